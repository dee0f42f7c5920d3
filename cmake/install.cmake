# What `cmake --install` and the packages hold; docs/install.md lists it. The folders are fixed, since the programs find
# each other by relative paths.

set(package_sources ${PROJECT_SOURCE_DIR}/deploy/package)
set(manuals ${PROJECT_BINARY_DIR}/manuals)
find_program(PYTHON python3 HINTS /usr/bin REQUIRED)
add_custom_command(OUTPUT ${manuals}/ndtrace-cli.1 ${manuals}/ndtraced.8 ${manuals}/completion.bash
                   COMMAND ${PYTHON} ${package_sources}/manuals.py ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} --into ${manuals}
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

install(FILES ${package_sources}/ndtraced.conf DESTINATION share/ndtrace)
install(DIRECTORY deploy/ DESTINATION share/ndtrace USE_SOURCE_PERMISSIONS
        REGEX "/deploy/(package|install-deps\\.sh)$|/__pycache__$" EXCLUDE)
install(FILES README.md LICENSE THIRD-PARTY.md DESTINATION share/doc/ndtrace)
install(DIRECTORY docs DESTINATION share/doc/ndtrace)
file(STRINGS THIRD-PARTY.md linked REGEX "\\| `[a-z0-9.+-]+` \\|$")
list(TRANSFORM linked REPLACE ".*`(.*)` \\|$" "\\1")
foreach(package IN LISTS linked)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/ndtrace/third-party RENAME ${package} OPTIONAL)
endforeach()

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The ndtrace authors")
set(CPACK_PACKAGE_DESCRIPTION
    "Tells where a step's time goes, which rank holds the others up, and who\ncaused a hang, with no change to the job.")
set(CPACK_PACKAGE_FILE_NAME ndtrace-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${package_sources}/debian/layout.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS passwd)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, openssl")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(file conffiles postinst prerm postrm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${package_sources}/debian/${file})
endforeach()
include(CPack)
