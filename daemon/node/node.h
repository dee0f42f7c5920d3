#pragma once

// The parts of one host's daemon. None knows a transport or another host.
//
// A thread takes locks in this order, and holds at most one from each line:
//
//   1. DiskKeeper::sweep_mutex_ or HealthMonitor::save_mutex_
//   2. PartFolder::digest_mutex
//   3. ProcessData::write_mutex_
//   4. PartFolder::manifest_mutex
//   5. CaptureScheduler::mutex_, HealthMonitor::mutex_ or History::mutex_
//   6. JobTable::mutex_
//   7. Job::mutex_, through LockedJob
//   8. DiskBudget::mutex_, ProcessData::mutex_, WriteQueue::mutex_, or that of the HistoryStore or the EventCommand
//
// The first four only make writers of the same files take turns. The others guard what requests read, and are never
// held during I/O, so a frozen disk does not delay `jobs`, `status` or a snapshot for `hang`.

#include "daemon/node/health/health_monitor.h"
#include "daemon/node/history/history.h"
#include "daemon/node/ingest/ingest.h"
#include "daemon/node/jobs/write_queue.h"
#include "daemon/node/monitor/capture_scheduler.h"
#include "daemon/node/monitor/stall_monitor.h"
#include "daemon/node/recording/control.h"

namespace ndtrace {

struct Node {
  explicit Node(NodeOptions options);
  ~Node() { writes.Finish(); }

  // Loads what an earlier daemon left in the state folder. Call it before anything else.
  void Restore();
  // Notices deaths, deadlines and a stuck disk. Call it several times a second.
  void Tick();
  // Keeps the manifests current. Call it as often, on another thread, since it waits for the disk.
  void SaveManifests() const;

  WriteQueue writes;
  JobTable jobs;
  DiskKeeper disk{jobs};
  RecordingControl recordings{jobs, disk};
  Ingest ingest{jobs, disk, writes};
  HardwareEvents hardware_events;
  HealthMonitor health{jobs, hardware_events};
  StallMonitor stalls{jobs, health, disk.budget()};
  CaptureScheduler captures{jobs};
  History history{jobs, hardware_events};

 private:
  bool disk_is_stuck_ = false;  // As of the last Tick.
};

}  // namespace ndtrace
