#pragma once

#include <string>

#include "proto/history.pb.h"

namespace ndtrace {

// `in_full` tells each job's story. Otherwise several jobs get a line each, and only those with events a story.
std::string RenderText(const pb::HistoryReply& history, bool in_full);
std::string RenderJson(const pb::HistoryReply& history);

std::string RenderText(const pb::HealthReply& health);
std::string RenderJson(const pb::HealthReply& health);

// One line, for the command of --on-event. Of `job`, which may be null, only its name, uid and attempt are used.
std::string RenderEventJson(const pb::Event& event, const pb::JobRecord* job);

// For `status`: lines, and a JSON object.
std::string RenderText(const pb::JobCondition& condition, bool alive);
std::string RenderJson(const pb::JobCondition& condition);

}  // namespace ndtrace
