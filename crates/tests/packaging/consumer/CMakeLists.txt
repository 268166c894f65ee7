# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# A project that uses libefa-rs: an installed one, or the one at GIT_URL.
cmake_minimum_required(VERSION 3.20)
project(consumer C)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(libefa GIT_REPOSITORY "${GIT_URL}" GIT_TAG "${GIT_COMMIT}")
  FetchContent_MakeAvailable(libefa)
else()
  find_package(libefa 1.7 REQUIRED)
endif()

add_executable(example "${EXAMPLE}")
target_link_libraries(example PRIVATE libefa::libefa)
