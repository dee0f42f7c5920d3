// The fake driver's simulated GPU. Work starts when it is launched or when its stream is free, whichever is later, and
// lasts as long as it was told to. Times are CLOCK_REALTIME, like CUPTI's.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>

namespace fake {

// As a duration: the work never ends, and nothing behind it on its stream starts. As a time: never.
inline constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

enum class WorkKind { kKernel, kCopy, kMemset };

struct Work {
  WorkKind kind = WorkKind::kKernel;
  std::string name;
  int64_t duration_ns = 1000;
  uint32_t stream = 7;
};

struct Execution {
  const Work& work;
  int64_t start_ns;
  int64_t end_ns;
  uint32_t correlation;
  uint64_t graph_node;  // 0 outside graphs.
  uint32_t device;
};

struct Call {
  uint32_t id;  // A CUpti_driver_api_trace_cbid.
  uint32_t correlation;
  const char* symbol;
  int64_t start_ns;
  uint64_t tool_data = 0;
};

// What the fake CUPTI sees of the driver. Every method runs on the thread that called the driver.
class Tool {
 public:
  virtual ~Tool() = default;
  virtual void Enter(Call& call) = 0;
  virtual void Exit(Call& call) = 0;
  virtual void Executes(const Execution& execution) = 0;
  virtual void NodeMade(uint64_t node, uint64_t original, WorkKind kind) = 0;
};

void AttachTool(Tool* tool);

int64_t NowNs();
// For the calling thread. FAKE_CUDA_DEVICES says how many there are; the default is 1.
void SetDevice(int device);
void Launch(const Work& work);
// A copy to pageable memory, which waits for the GPU inside the call. It returns once that file exists.
void CopyToHost(const std::string& until_file);
// Waits for all streams that are not stuck.
void Synchronize();
// Runs the function on the driver's callback thread, now or, during a capture, at each replay.
void LaunchHostFunction(const std::function<void()>& function);

// There is one graph, and only one thread may use it.
void BeginCapture();
bool IsCapturing();
void EndCaptureAndInstantiate();
void ReplayGraph();

}  // namespace fake
