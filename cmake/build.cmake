# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# The `libefa-cargo` target: runs Cargo, and lays the library out under lib/ as it will be installed.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "libefa-rs builds for Linux only")
endif()

set(rust_advice "Rust ${LIBEFA_OLDEST_RUST} or later is needed: on Debian 12, install cargo-web")
find_program(LIBEFA_CARGO cargo PATHS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin"
             NO_CMAKE_FIND_ROOT_PATH DOC "The cargo program")
if(NOT LIBEFA_CARGO)
  message(FATAL_ERROR "Found no cargo. ${rust_advice}")
endif()
execute_process(COMMAND "${LIBEFA_CARGO}" --version OUTPUT_VARIABLE cargo_version)
string(REGEX MATCH "[0-9]+\\.[0-9]+" cargo_version "${cargo_version}")
if(NOT cargo_version VERSION_GREATER_EQUAL LIBEFA_OLDEST_RUST)
  set(found "${LIBEFA_CARGO} has version \"${cargo_version}\"")
  # So that the next run looks again.
  unset(LIBEFA_CARGO CACHE)
  message(FATAL_ERROR "${found}. ${rust_advice}")
endif()

get_filename_component(target_dir "${LIBEFA_CARGO_TARGET_DIR}" ABSOLUTE BASE_DIR "${PROJECT_BINARY_DIR}")
set(cargo_arguments build --release --locked --target-dir "${target_dir}")
# Make's flags name a job server that this command cannot reach, which Cargo would warn of.
set(cargo_environment --unset=MAKEFLAGS --unset=MFLAGS --unset=CARGO_BUILD_TARGET)
set(LIBEFA_CARGO_OUTPUT "${target_dir}/release")

if(NOT LIBEFA_TOOLS)
  list(APPEND cargo_arguments --package libefa)
endif()
if(LIBEFA_USDT)
  list(APPEND cargo_arguments --features libefa/usdt)
endif()
if(LIBEFA_RUST_TARGET)
  string(MAKE_C_IDENTIFIER "CARGO_TARGET_${LIBEFA_RUST_TARGET}_LINKER" linker_variable)
  string(TOUPPER "${linker_variable}" linker_variable)
  list(APPEND cargo_environment "${linker_variable}=${CMAKE_C_COMPILER}")
  list(APPEND cargo_arguments --target "${LIBEFA_RUST_TARGET}")
  set(LIBEFA_CARGO_OUTPUT "${target_dir}/${LIBEFA_RUST_TARGET}/release")
elseif(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "To cross-compile, set LIBEFA_RUST_TARGET, such as aarch64-unknown-linux-gnu")
endif()

set(LIBEFA_BUILT_LIBDIR "${PROJECT_BINARY_DIR}/lib")
set(LIBEFA_BUILT_LIBRARY "${LIBEFA_BUILT_LIBDIR}/${LIBEFA_FILE_NAME}")
file(MAKE_DIRECTORY "${LIBEFA_BUILT_LIBDIR}/libibverbs")
file(CREATE_LINK ${LIBEFA_FILE_NAME} "${LIBEFA_BUILT_LIBDIR}/libefa.so.1" SYMBOLIC)
file(CREATE_LINK libefa.so.1 "${LIBEFA_BUILT_LIBDIR}/libefa.so" SYMBOLIC)
# Each libibverbs opens the name that ends in its own private ABI. Installing adds that of the one in use.
foreach(abi IN LISTS LIBEFA_ABIS)
  file(CREATE_LINK ../${LIBEFA_FILE_NAME} "${LIBEFA_BUILT_LIBDIR}/libibverbs/libefa-rdmav${abi}.so" SYMBOLIC)
endforeach()

# It always runs: Cargo knows what is out of date.
add_custom_target(libefa-cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env ${cargo_environment} "${LIBEFA_CARGO}" ${cargo_arguments}
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${LIBEFA_CARGO_OUTPUT}/libefa.so" "${LIBEFA_BUILT_LIBRARY}"
  BYPRODUCTS "${LIBEFA_BUILT_LIBRARY}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)
