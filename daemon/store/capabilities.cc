#include "daemon/store/capabilities.h"

namespace ndtrace {

Capabilities CapabilitiesOf(const pb::Manifest& manifest) {
  if (manifest.has_capabilities()) {
    const pb::Capabilities& stated = manifest.capabilities();
    return {stated.every_kernel(), stated.launches(), stated.waits(), stated.continuous_time(), stated.counts_losses()};
  }
  // The agent states none, and older imports have a single flag for the first four.
  const bool full = !manifest.sampled_steps();
  return {full, full, full, full, manifest.source().empty() || manifest.source() == "agent"};
}

void SetCapabilities(const Capabilities& capabilities, pb::Manifest& manifest) {
  pb::Capabilities& stated = *manifest.mutable_capabilities();
  stated.set_every_kernel(capabilities.every_kernel);
  stated.set_launches(capabilities.launches);
  stated.set_waits(capabilities.waits);
  stated.set_continuous_time(capabilities.continuous_time);
  stated.set_counts_losses(capabilities.counts_losses);
  manifest.set_sampled_steps(!capabilities.continuous_time);
}

}  // namespace ndtrace
