set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_library(bare-cupti MODULE bare_cupti.cc)
target_link_libraries(bare-cupti PRIVATE agent_cupti)
target_link_options(bare-cupti PRIVATE LINKER:--exclude-libs,ALL)

add_executable(ledger-cost ledger_cost.cc)
target_link_libraries(ledger-cost PRIVATE ${CMAKE_DL_LIBS})

add_executable(ingest-load ingest_load.cc)
target_link_libraries(ingest-load PRIVATE agent_uplink ndtrace_sim)

add_executable(hung-cluster hung_cluster.cc)
target_compile_options(hung-cluster PRIVATE -O1)
target_link_libraries(hung-cluster PRIVATE ndtrace_rpc ndtrace_sim)

add_library(stack_churn MODULE stack_churn.cc)
target_link_libraries(stack_churn PRIVATE agent_stacks)
target_link_options(stack_churn PRIVATE LINKER:--exclude-libs,ALL)

add_executable(history-month history_month.cc)
target_compile_options(history-month PRIVATE -O0)
target_link_libraries(history-month PRIVATE ndtrace_history)
