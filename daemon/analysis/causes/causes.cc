#include "daemon/analysis/causes/causes.h"

#include <vector>

#include "daemon/analysis/causes/counter_causes.h"
#include "daemon/analysis/causes/stacks.h"

namespace ndtrace {

void AddCauses(const CauseInput& input, Detections& found) {
  // In this order: each leaves alone the causes that an earlier one has named.
  const std::vector<void (*)(const CauseInput&, Detections&)> sources = {AddCounterCauses, AddCausesFromStacks};
  for (const auto add : sources) add(input, found);
}

}  // namespace ndtrace
