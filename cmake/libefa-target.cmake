# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Defines libefa::libefa, or sets the variable that `problem` names. Further arguments go to add_library.
function(libefa_import library include_dir problem)
  find_path(LIBEFA_IBVERBS_INCLUDE_DIR infiniband/verbs.h HINTS "${include_dir}")
  get_filename_component(libdir "${library}" DIRECTORY)
  find_library(LIBEFA_IBVERBS_LIBRARY ibverbs HINTS "${libdir}")
  if(NOT LIBEFA_IBVERBS_INCLUDE_DIR OR NOT LIBEFA_IBVERBS_LIBRARY)
    set(${problem} "libefa needs libibverbs: install libibverbs-dev, or add its prefix to CMAKE_PREFIX_PATH"
        PARENT_SCOPE)
    return()
  endif()
  set(${problem} "" PARENT_SCOPE)

  add_library(libefa::libefa SHARED IMPORTED ${ARGN})
  # Our folder is first, because the other has rdma-core's efadv.h.
  set_target_properties(libefa::libefa PROPERTIES
    IMPORTED_LOCATION "${library}"
    IMPORTED_SONAME libefa.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir};${LIBEFA_IBVERBS_INCLUDE_DIR}"
    INTERFACE_LINK_LIBRARIES "${LIBEFA_IBVERBS_LIBRARY}")
endfunction()
