# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Builds with Cargo, and installs as rdma-core installs its provider. See docs/install.md.
cmake_minimum_required(VERSION 3.20...3.31)

include(cmake/versions.cmake)
# C is for GNUInstallDirs, which asks the compiler about the platform.
project(libefa-rs VERSION ${LIBEFA_PROJECT_VERSION} LANGUAGES C)
include(GNUInstallDirs)

option(LIBEFA_TOOLS "Build and install libefa-run, efa-sim and efa-doctor" ON)
option(LIBEFA_USDT "Build the provider with its USDT tracepoints" OFF)
set(LIBEFA_RUST_TARGET "" CACHE STRING "Rust's name for the target, when cross-compiling, such as aarch64-unknown-linux-gnu")
set(LIBEFA_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where Cargo builds")

include(cmake/build.cmake)
include(cmake/install.cmake)

# Under add_subdirectory or FetchContent, offer the target that find_package would.
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  include(cmake/libefa-target.cmake)
  libefa_import("${LIBEFA_BUILT_LIBRARY}" "${PROJECT_SOURCE_DIR}/include" missing GLOBAL)
  if(missing)
    message(FATAL_ERROR "${missing}")
  endif()
  add_dependencies(libefa::libefa libefa-cargo)
endif()
