# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Reads every version number from the file that owns it.

# Sets `result` to the distinct values, in ascending order, of the one group in `pattern`.
function(libefa_read result file pattern)
  set(path "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(REGEX MATCHALL "${pattern}" values "${text}")
  if(NOT values)
    message(FATAL_ERROR "Nothing in ${file} matches ${pattern}")
  endif()
  list(TRANSFORM values REPLACE "${pattern}" "\\1")
  list(REMOVE_DUPLICATES values)
  list(SORT values COMPARE NATURAL)
  set(${result} "${values}" PARENT_SCOPE)
endfunction()

libefa_read(LIBEFA_PROJECT_VERSION Cargo.toml "\nversion = \"([0-9.]+)\"")
libefa_read(LIBEFA_OLDEST_RUST Cargo.toml "\nrust-version = \"([0-9.]+)\"")
libefa_read(LIBEFA_ABIS src/loader/release.rs ", abi: ([0-9]+)")
libefa_read(releases src/loader/release.rs "Release { number: ([0-9]+)")
libefa_read(nodes libefa.map "\nEFA_([0-9.]+)")

# The version that rdma-core gives the same interface, so that version checks written for it keep their meaning.
list(GET nodes -1 node)
list(GET releases -1 release)
set(LIBEFA_INTERFACE_VERSION ${node}.${release}.0)

# ldconfig points libefa.so.1 at the highest name in a folder, and this is above every stock one.
set(LIBEFA_FILE_PREFIX libefa.so.1.999)
set(LIBEFA_FILE_NAME ${LIBEFA_FILE_PREFIX}.${LIBEFA_PROJECT_VERSION})
