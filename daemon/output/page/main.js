/* eslint-env browser */
/* global report, verdictSection, qualitySection, heatSection, stepsSection, breakdownSection, TimelineView */

const timeline = new TimelineView();
const sections = {
  job: [report.job],
  verdict: verdictSection(),
  quality: qualitySection(),
  heat: heatSection((rank) => timeline.showRank(rank)),
  steps: stepsSection(),
  breakdown: breakdownSection(),
  timeline: timeline.section(),
};
for (const [id, children] of Object.entries(sections)) {
  document.getElementById(id).append(...children.flat().filter(Boolean));
}
document.title = `ndtrace: ${report.job}`;
timeline.arrange();
