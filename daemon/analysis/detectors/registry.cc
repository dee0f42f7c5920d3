#include "daemon/analysis/detectors/detector.h"

namespace ndtrace {

// Each is defined in a file of its own. Warnings, and findings that save as much, are reported in this order.
// clang-format off
#define NDT_FOR_EACH_DETECTOR(X) \
  X(DetectSlowGpu) \
  X(DetectDataImbalance) \
  X(DetectStageImbalance) \
  X(DetectSlowHost) \
  X(DetectSlowLink) \
  X(DetectLostOverlap)
// clang-format on

#define NDT_DECLARE(name) Detections name(const DetectorInput& input);
NDT_FOR_EACH_DETECTOR(NDT_DECLARE)

std::span<const Detector> RegisteredDetectors() {
#define NDT_LIST(name) name,
  static constexpr Detector kDetectors[] = {NDT_FOR_EACH_DETECTOR(NDT_LIST)};
  return kDetectors;
}

}  // namespace ndtrace
