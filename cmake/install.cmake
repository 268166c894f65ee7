# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# What `cmake --install` installs, and the `uninstall` target.

include(CMakePackageConfigHelpers)

set(generated "${PROJECT_BINARY_DIR}/generated")
set(libdir "${CMAKE_INSTALL_LIBDIR}")

# Installs files that rdma-core may have installed too, and notes them for stock.cmake.
macro(libefa_install_over_stock destination)
  foreach(file IN ITEMS ${ARGN})
    get_filename_component(name "${file}" NAME)
    list(APPEND LIBEFA_SHARED_PATHS "${destination}/${name}")
  endforeach()
  install(FILES ${ARGN} DESTINATION "${destination}")
endmacro()

find_library(LIBEFA_IBVERBS_RUNTIME libibverbs.so.1
             DOC "The libibverbs to name a plugin for, if the install's own libdir has none")

# The prefix is not final until install time, because of `cmake --install --prefix`. Nor is the libibverbs.
install(CODE "
  include(\"${generated}/stock.cmake\")
  libefa_make_plugin_links(libefa_plugin_links)
  libefa_set_stock_aside(\"\${libefa_plugin_links}\")
  get_filename_component(LIBEFA_PREFIX \"\${CMAKE_INSTALL_PREFIX}/\" ABSOLUTE)
  configure_file(\"${generated}/libefa.pc.in\" \"${generated}/libefa.pc\" @ONLY)")

# The provider.
install(FILES "${LIBEFA_BUILT_LIBRARY}" DESTINATION "${libdir}")
libefa_install_over_stock("${libdir}" "${LIBEFA_BUILT_LIBDIR}/libefa.so.1" "${LIBEFA_BUILT_LIBDIR}/libefa.so")
install(CODE "
  cmake_path(APPEND LIBEFA_PREFIX \"${libdir}/libibverbs\" OUTPUT_VARIABLE libefa_plugin_dir)
  file(INSTALL \${libefa_plugin_links} DESTINATION \"\${libefa_plugin_dir}\")")

# GNUInstallDirs moves etc out of some prefixes: that of /usr is /etc.
set(sysconfdir "${CMAKE_INSTALL_FULL_SYSCONFDIR}")
if(sysconfdir STREQUAL "${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_SYSCONFDIR}")
  set(sysconfdir "${CMAKE_INSTALL_SYSCONFDIR}")
endif()
libefa_install_over_stock("${sysconfdir}/libibverbs.d" cmake/efa.driver)

# The development files.
libefa_install_over_stock("${CMAKE_INSTALL_INCLUDEDIR}/infiniband" include/infiniband/efadv.h)

set(pc_prefix "\${prefix}")
cmake_path(APPEND pc_prefix "${libdir}" OUTPUT_VARIABLE LIBEFA_PC_LIBDIR)
cmake_path(APPEND pc_prefix "${CMAKE_INSTALL_INCLUDEDIR}" OUTPUT_VARIABLE LIBEFA_PC_INCLUDEDIR)
set(LIBEFA_PREFIX "@LIBEFA_PREFIX@")
configure_file(cmake/libefa.pc.in "${generated}/libefa.pc.in" @ONLY)
libefa_install_over_stock("${libdir}/pkgconfig" "${generated}/libefa.pc")

configure_package_config_file(cmake/libefa-config.cmake.in "${generated}/libefa-config.cmake"
  INSTALL_DESTINATION "${libdir}/cmake/libefa"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file("${generated}/libefa-config-version.cmake"
  VERSION ${LIBEFA_INTERFACE_VERSION} COMPATIBILITY SameMajorVersion)
install(FILES "${generated}/libefa-config.cmake" "${generated}/libefa-config-version.cmake" cmake/libefa-target.cmake
        DESTINATION "${libdir}/cmake/libefa")

foreach(section 3 7)
  file(GLOB pages CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/man/*.${section}")
  libefa_install_over_stock("${CMAKE_INSTALL_MANDIR}/man${section}" ${pages})
endforeach()

if(LIBEFA_TOOLS)
  install(PROGRAMS "${LIBEFA_CARGO_OUTPUT}/efa-doctor" DESTINATION "${CMAKE_INSTALL_BINDIR}")
  install(FILES man/efa-doctor.1 man/efa-sim.1 man/libefa-run.1 DESTINATION "${CMAKE_INSTALL_MANDIR}/man1")

  # These two find their libraries beside themselves, whatever the libdir is called, so each command is a link.
  # The libefa.so there is the provider of libefa-run and of `efa-sim run --provider bundled`.
  foreach(library libefa.so libefa_require.so libefa_run.so libefa_sim.so libefa_sim_audit.so)
    install(FILES "${LIBEFA_CARGO_OUTPUT}/${library}" DESTINATION "${libdir}/efa-sim")
  endforeach()
  foreach(program efa-sim libefa-run)
    install(PROGRAMS "${LIBEFA_CARGO_OUTPUT}/${program}" DESTINATION "${libdir}/efa-sim")
    file(RELATIVE_PATH target "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}/efa-sim/${program}")
    file(CREATE_LINK "${target}" "${generated}/${program}" SYMBOLIC)
    install(FILES "${generated}/${program}" DESTINATION "${CMAKE_INSTALL_BINDIR}")
  endforeach()
endif()

install(CODE "libefa_record_checksums()")

configure_file(cmake/stock.cmake.in "${generated}/stock.cmake" @ONLY)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  file(WRITE "${generated}/uninstall.cmake" "include(\"${generated}/stock.cmake\")\nlibefa_uninstall()\n")
  add_custom_target(uninstall COMMAND "${CMAKE_COMMAND}" -P "${generated}/uninstall.cmake" VERBATIM)
endif()
