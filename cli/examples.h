#pragma once

#include <string_view>

namespace ndtrace {

// These end each command's --help, and the man page is made from that.
struct Example {
  std::string_view help_of;  // Empty for the program itself.
  const char* purpose;
  const char* words;
};

inline constexpr Example kExamples[] = {
    {"", "Record five steps of a job, with no daemon", "run -o capture --skip-steps 10 --steps 5 -- torchrun train.py"},
    {"", "Read the verdict", "report capture"},
    {"", "Ask the daemons who hung a job", "hang --job 4242"},
    {"run", "Record five steps after warm-up", "run -o capture --skip-steps 10 --steps 5 -- torchrun train.py"},
    {"jobs", "Find a job's name", "jobs --all-hosts"},
    {"status", "Follow a job's step time", "status --job 4242 --watch"},
    {"start", "Record 20 steps, for `stop` to fetch", "start --job 4242 --steps 20"},
    {"start", "Keep the last minute, for `fetch` after a rare slow step", "start --job 4242 --keep 60s"},
    {"stop", "Save the recording and print its verdict", "stop --job 4242 -o capture"},
    {"fetch", "Add the kernels of more ranks to a capture", "fetch --job 4242 -o capture --ranks 4-7"},
    {"hang", "Name the rank that all others wait for, and keep the evidence", "hang --job 4242 -o evidence"},
    {"hang", "The same from PyTorch's Flight Recorder dumps", "hang dumps"},
    {"stacks", "See what two ranks are doing now", "stacks --job 4242 --ranks 0,5"},
    {"doctor", "Check this host and its peers", "doctor"},
    {"history", "See how last night's job ended", "history --job 4242"},
    {"health", "Find hosts that were often the culprit", "health --since 30d"},
    {"report", "Print the verdict, and write the page", "report capture --html report.html"},
    {"report", "Look at the slow steps alone", "report capture --steps 3,4 --full"},
    {"diff", "See whether a change helped", "diff before after --html diff.html"},
    {"diff", "Fail a CI run if steps became slower", "diff before after --fail-above 3%"},
    {"export", "Open a pipeline's schedule in Perfetto", "export capture --view pp -o timeline.pftrace"},
    {"sql", "List the ranks that compute longest", "sql capture 'select rank, compute_ns from ranks order by 2 desc'"},
    {"import", "Convert a folder of torch.profiler traces", "import traces -o capture"},
};

}  // namespace ndtrace
