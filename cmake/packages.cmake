# What `cpack` makes of the installed files: a tarball, a .deb and an RPM.

set(CPACK_GENERATOR TGZ DEB RPM)
set(CPACK_PACKAGE_CONTACT "The ndtrace authors")
set(CPACK_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})
set(CPACK_PACKAGE_DESCRIPTION
    "Tells where a step's time goes, which rank holds the others up, and who\ncaused a hang, with no change to the job.")
set(CPACK_PACKAGE_FILE_NAME ndtrace-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${package_sources}/layout.cmake)

# Both kinds name their needs outright. A scan of the binaries would ask for this machine's glibc, and would offer
# DuckDB's private libraries to other packages.
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  set(CPACK_DEBIAN_PACKAGE_ARCHITECTURE arm64)
endif()
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${NDTRACE_NEEDED_GLIBC}), passwd")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, openssl")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(file conffiles postinst prerm postrm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${package_sources}/debian/${file})
endforeach()

set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_ARCHITECTURE ${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_PACKAGE_DESCRIPTION})
set(CPACK_RPM_PACKAGE_GROUP Development/Tools)
set(CPACK_RPM_PACKAGE_LICENSE Apache-2.0)
set(CPACK_RPM_PACKAGE_AUTOREQPROV no)
set(CPACK_RPM_PACKAGE_REQUIRES "glibc >= ${NDTRACE_NEEDED_GLIBC}")
set(CPACK_RPM_PACKAGE_REQUIRES_POST /usr/sbin/useradd)
set(CPACK_RPM_PACKAGE_RELOCATABLE OFF)
set(CPACK_PACKAGE_RELOCATABLE OFF)
set(CPACK_RPM_USER_FILELIST "%config(noreplace) /etc/ndtrace/ndtraced.conf")
foreach(folder lib/systemd lib/systemd/system share/bash-completion share/bash-completion/completions share/man
               share/man/man1 share/man/man8 share/zsh share/zsh/site-functions)
  list(APPEND CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION /usr/${folder})
endforeach()
set(CPACK_RPM_POST_INSTALL_SCRIPT_FILE ${package_sources}/rpm/post.sh)
set(CPACK_RPM_PRE_UNINSTALL_SCRIPT_FILE ${package_sources}/rpm/preun.sh)
set(CPACK_RPM_POST_UNINSTALL_SCRIPT_FILE ${package_sources}/rpm/postun.sh)
# rpmbuild is to take the files as they are, and add no links to them by their build ids.
set(CPACK_RPM_SPEC_INSTALL_POST "/bin/true\n%define _build_id_links none")

include(CPack)
