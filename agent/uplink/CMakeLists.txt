ndtrace_library(agent_uplink agent_core ext::grpc_unsecure)
