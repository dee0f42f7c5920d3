"""What is installed beside the programs agrees with them."""

import re
import shutil

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, start_job
from harness.product import BUILD, CLI, DAEMON, ROOT

CONFIGURATION = ROOT / "deploy/package/ndtraced.conf"


def flags_of(product, *command):
    text = product.spawn([*command, "--help"]).succeed().stdout
    return set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.MULTILINE)) - {"--help"}


def commands_of(product):
    return re.findall(r"^  (\w+)  ", product.cli("--help").stdout.partition("Subcommands:")[2], re.MULTILINE)


def complete(product, *words):
    script = 'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _ndtrace "$1" "${@: -1}" "${@: -2:1}"'
    shell = ["bash", "-c", script + '; echo "${COMPREPLY[@]}"', BUILD / "manuals/completion.bash", *words]
    return set(product.spawn(shell).succeed().stdout.split())


def test_completion_offers_every_command_and_flag(product):
    commands = commands_of(product)
    assert complete(product, "ndtrace-cli", "") == set(commands) >= {"run", "doctor"}
    for command in commands:
        assert complete(product, "ndtrace-cli", command, "--") == flags_of(product, CLI, command) | {"--help"}
    assert complete(product, "/usr/bin/ndtraced", "--") == flags_of(product, DAEMON) | {"--help"}
    assert complete(product, "ndtrace-cli", "sto") == {"stop"}
    for words in (["report", ""], ["start", "--job", "-"], ["run", "--", "torchrun", "--"]):
        assert complete(product, "ndtrace-cli", *words) == set()


def test_both_shells_offer_values_and_job_names(product):
    product.daemon()
    for name in "train", "$(date>ran)":
        start_job(product, name=name)
    assert complete(product, CLI, "export", "--view", "") == {"pp", "dp", "cp", "tp", "ep"}
    assert complete(product, CLI, "start", "--level", "=", "f") == {"full"}
    assert complete(product, CLI, "stop", "--job", "") == {"train", r"\$\(date\>ran\)"}
    assert complete(product, CLI, "stop", "--job", "t") == {"train"}

    shutil.copy(BUILD / "manuals/completion.zsh", product.folder / "_ndtrace")
    lines = [f"{CLI} export --format p", f"{CLI} stop --job t", f"{CLI} stop --job="]
    offers = product.spawn(["zsh", "-fc", ASK_ZSH, "zsh", *lines]).succeed().stdout.splitlines()
    assert [set(line.split()) for line in offers[:2]] == [{"perfetto", "parquet"}, {"train"}]
    assert len(set(offers[2].split())) == 2 and not (product.folder / "ran").exists()


# Types each argument and a Tab into an interactive zsh, and prints a line of what is offered for it.
ASK_ZSH = r"""
zmodload zsh/zpty
zpty shell zsh -fi
zpty -w shell 'fpath=($PWD $fpath); autoload compinit; compinit -uD; zstyle ":completion:*" verbose no
compadd() {
  local found
  if [[ " $* " == *" -"[ADO]" "* ]]; then builtin compadd "$@"; return; fi
  builtin compadd -O found "$@"
  offered+=($found)
  builtin compadd "$@"
}
offer() { offered=(); _main_complete; compstate[list]= compstate[insert]=; echo -E $offered >>offers; echo ASKED$? }
zle -C offer complete-word offer; bindkey -e; bindkey "^I" offer; print READY$?'
zpty -r shell seen '*READY0*'
for line; do
  zpty -w -n shell $'\C-U'$line$'\t'
  zpty -r shell seen '*ASKED0*'
done
zpty -d shell
cat offers
"""


def test_zsh_offers_every_command_and_flag(product):
    shutil.copy(BUILD / "manuals/completion.zsh", product.folder / "_ndtrace")
    (product.folder / "capture-1").mkdir()
    commands = commands_of(product)
    expected = {f"ndtrace-cli {command} --": flags_of(product, CLI, command) | {"--help"} for command in commands}
    expected["/usr/bin/ndtraced --"] = flags_of(product, DAEMON) | {"--help"}
    expected |= {"ndtrace-cli ": set(commands), "ndtrace-cli sto": {"stop"}, "ndtrace-cli --v": {"--version"}}
    expected |= {"ndtrace-cli report capt": {"capture-1"}, "ndtrace-cli run -- ndtrace-cli sto": {"stop"}}
    lines = product.spawn(["zsh", "-fc", ASK_ZSH, "zsh", *expected]).succeed().stdout.splitlines()
    assert dict(zip(expected, (set(line.split()) for line in lines))) == expected


def test_the_man_pages_render_with_every_flag(product):
    def render(page):
        man = product.spawn(["groff", "-man", "-ww", "-Tascii", "-P-cbou", BUILD / "manuals" / page]).succeed()
        assert man.stderr == ""
        return man.stdout

    sections = dict(re.findall(r"^   (\w+) \[OPTIONS\](.*?)(?=^ {0,3}\S)", render("ndtrace-cli.1"), re.M | re.S))
    assert list(sections) == commands_of(product)
    for command, text in [*(([CLI, name], text) for name, text in sections.items()), ([DAEMON], render("ndtraced.8"))]:
        assert set(re.findall(r"^ {7}(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)) == flags_of(product, *command)
        examples = product.spawn([*command, "--help"]).succeed().stdout.partition("Examples:\n")[2].strip()
        assert examples.splitlines()[-1].strip() in text


def test_the_page_of_commands_has_every_variable():
    sources = [path.read_text() for folder in ("agent", "cli", "daemon") for path in (ROOT / folder).rglob("*.cc")]
    variables = set(re.findall(r'"(NDTRACE_[A-Z_]+)"', "".join(sources)))
    assert "NDTRACE_JOB" in variables
    assert variables <= set(re.findall(r"NDTRACE_\w+", (ROOT / "docs/commands.md").read_text()))


@pytest.mark.parametrize("uncommented", [False, True], ids=["as_shipped", "every_setting"])
def test_the_configuration_file_has_every_setting_and_is_accepted(product, cluster, uncommented):
    text = CONFIGURATION.read_text()
    names = re.findall(r"^# ([\w-]+) = ", text, re.MULTILINE)
    assert {f"--{name}" for name in names} == flags_of(product, DAEMON) - {"--config", "--version"}
    product.spawn([ROOT / "deploy/make-certificates.sh", "certificates", "node"]).succeed()
    path = product.new_path("ndtraced.conf")
    path.write_text(re.sub(r"^# ", "", text, flags=re.MULTILINE) if uncommented else text)
    # Flags override the file, and keep this daemon to itself.
    folders = [f"--runtime-dir={product.scratch}/run", f"--state-dir={product.state}"]
    network = ["--metrics-listen=off", f"--peer-listen=127.0.0.1:{cluster.port}", "--certificates=certificates/node"]
    product.daemon("--config", path, *folders, *network)


def test_every_library_that_is_built_in_has_its_licence_listed():
    libraries = set(re.findall(r"\b[\w+-]+-dev\b", (ROOT / "deploy/install-deps.sh").read_text()))
    libraries = {name for name in libraries if name.startswith(("lib", "zlib", "nlohmann"))}
    libraries -= {"libgtest-dev", "libgmock-dev"}
    assert "libssl-dev" in libraries
    assert libraries <= set(re.findall(r"`(.*?)`", (ROOT / "THIRD-PARTY.md").read_text()))


def test_an_installation_works_after_it_is_moved(product):
    product.spawn(["cmake", "--install", BUILD, "--prefix", product.scratch / "first"]).succeed()
    prefix = (product.scratch / "first").rename(product.scratch / "moved here")
    agent = prefix / "lib/ndtrace/libagent.so"
    assert (prefix / "lib/libagent.so").resolve() == agent
    assert "Apache" in (prefix / "share/doc/ndtrace/third-party/libabsl-dev").read_text()
    product.spawn([prefix / "bin/ndtrace-cli", "run", "-o", "capture", "--", FAKE_JOB, "eager 7"], FAKE_ENV).succeed()
    assert product.json("report", "capture")["ranks"][0]["kernels"] == 7

    def prolog(cuda=None, nvtx=None):
        script = prefix / "share/ndtrace/slurm/task-prolog.sh"
        lines = product.spawn([script], {"CUDA_INJECTION64_PATH": cuda, "NVTX_INJECTION64_PATH": nvtx}).succeed().stdout
        return lines.replace(str(agent), "AGENT").replace("_INJECTION64_PATH", "").splitlines()

    assert prolog() == ["export CUDA=AGENT", "export NVTX=AGENT"]
    assert (prolog(agent), prolog(agent, agent)) == (["export NVTX=AGENT"], [])
    assert (prolog(None, "/other.so"), prolog("/other.so")) == (["export CUDA=AGENT"], [])
    assert prolog("/other.so", agent) == ["unset NVTX"]
    agent.unlink()
    assert (prolog(), prolog(agent, agent)) == ([], ["unset CUDA", "unset NVTX"])
