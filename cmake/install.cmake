# What `cmake --install` and the packages hold; docs/install.md lists it. The folders are fixed, since the programs find
# each other by relative paths.

set(package_sources ${PROJECT_SOURCE_DIR}/deploy/package)
set(manuals ${PROJECT_BINARY_DIR}/manuals)
find_program(PYTHON python3 HINTS /usr/bin REQUIRED)
add_custom_command(OUTPUT ${manuals}/ndtrace-cli.1 ${manuals}/ndtraced.8 ${manuals}/completion.bash
                          ${manuals}/completion.zsh
                   COMMAND ${PYTHON} ${package_sources}/manuals.py ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} --into ${manuals}
                           --emulator ${CMAKE_CROSSCOMPILING_EMULATOR}
                   DEPENDS ndtrace-cli ndtraced ${package_sources}/manuals.py)
add_custom_target(manuals ALL DEPENDS ${manuals}/ndtrace-cli.1)

install(TARGETS ndtrace-cli ndtraced DESTINATION bin)
install(TARGETS agent DESTINATION lib/ndtrace)
# So that an installation can stand in for a build folder.
file(CREATE_LINK ndtrace/libagent.so ${PROJECT_BINARY_DIR}/agent-link SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/agent-link DESTINATION lib RENAME libagent.so)
install(FILES ${package_sources}/ndtraced.service DESTINATION lib/systemd/system)

install(FILES ${manuals}/ndtrace-cli.1 DESTINATION share/man/man1)
install(FILES ${manuals}/ndtraced.8 DESTINATION share/man/man8)
foreach(program ndtrace-cli ndtraced)
  install(FILES ${manuals}/completion.bash DESTINATION share/bash-completion/completions RENAME ${program})
endforeach()
install(FILES ${manuals}/completion.zsh DESTINATION share/zsh/site-functions RENAME _ndtrace)

install(FILES ${package_sources}/ndtraced.conf DESTINATION share/ndtrace)
install(DIRECTORY deploy/ DESTINATION share/ndtrace USE_SOURCE_PERMISSIONS
        REGEX "/deploy/(package|install-deps\\.sh)$|/__pycache__$" EXCLUDE)
install(FILES README.md LICENSE THIRD-PARTY.md DESTINATION share/doc/ndtrace)
install(DIRECTORY docs DESTINATION share/doc/ndtrace)
file(STRINGS THIRD-PARTY.md linked REGEX "\\| `[a-z0-9.+-]+` \\|$")
list(TRANSFORM linked REPLACE ".*`(.*)` \\|$" "\\1")
string(REGEX MATCH "^[0-9]+" compiler_major ${CMAKE_CXX_COMPILER_VERSION})
list(APPEND linked libstdc++-${compiler_major}-dev)
foreach(package IN LISTS linked)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/ndtrace/third-party RENAME ${package} OPTIONAL)
endforeach()
