# Builds the native back end (unspool._native) and the sampler (unspool._choose).
cmake_minimum_required(VERSION 3.26)
project(unspool LANGUAGES CXX)

option(UNSPOOL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(UNSPOOL_SELF_TEST "Build only the kernels' self-test, which needs no Python" OFF)
set(UNSPOOL_FAMILIES portable avx2 avx_vnni avx512 avx512_vnni neon_dot
  CACHE STRING "The CPU families to build kernels for, where the target has them")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The same bits in any batch: the compiler must not fuse a product and a sum in one tile and not in another.
if(MSVC)
  add_compile_options(/fp:precise)
else()
  add_compile_options(-ffp-contract=off)
endif()
if(MSVC)
  # The kernels use constants inside generic lambdas, as the standard allows, and make very many functions of them.
  add_compile_options(/permissive- /bigobj)
  add_compile_definitions(NOMINMAX)
endif()
if(UNSPOOL_SANITIZE)
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1)
  add_compile_definitions(UNSPOOL_SANITIZE _GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
  # The kernels run several times as fast if their vectors stay in registers, which checks of local variables' lifetimes
  # prevent. Null pointers and the sizes of objects are still checked, by AddressSanitizer.
  set(kernel_options -O2 -fno-sanitize-address-use-after-scope -fno-sanitize=null,object-size)
endif()

find_package(Threads REQUIRED)
add_library(unspool_core STATIC
  csrc/encoder.cpp csrc/head.cpp csrc/moments.cpp csrc/network.cpp csrc/pass.cpp csrc/pool.cpp
  csrc/prediction_head.cpp csrc/weights.cpp
  csrc/pack/feedback.cpp csrc/pack/gguf.cpp csrc/pack/pack.cpp csrc/pack/panel.cpp csrc/pack/rounding.cpp
  csrc/cache/cache.cpp csrc/cache/pages.cpp csrc/cache/sequence.cpp csrc/cache/transfer.cpp csrc/kernels/dispatch.cpp
  csrc/ops/attention.cpp csrc/ops/experts.cpp csrc/ops/gated_delta.cpp csrc/ops/mamba2.cpp csrc/ops/mlp.cpp
  csrc/ops/op.cpp csrc/ops/parallel.cpp csrc/ops/per_layer_input.cpp csrc/ops/router.cpp csrc/ops/short_conv.cpp)
target_include_directories(unspool_core PUBLIC csrc)
target_link_libraries(unspool_core PUBLIC Threads::Threads)
if(NOT MSVC)
  target_compile_options(unspool_core PRIVATE -Wall -Wextra)
endif()

# One kernel source, compiled once for each CPU family. Only these objects may use the family's instructions.
function(add_kernels family)
  if(NOT family IN_LIST UNSPOOL_FAMILIES)
    return()
  endif()
  string(TOUPPER ${family} upper)
  add_library(kernels_${family} OBJECT csrc/kernels/kernels.cpp)
  target_include_directories(kernels_${family} PRIVATE csrc)
  target_compile_definitions(kernels_${family} PRIVATE UNSPOOL_${upper} UNSPOOL_FAMILY=${family})
  target_compile_options(kernels_${family} PRIVATE ${ARGN} ${kernel_options})
  target_sources(unspool_core PRIVATE $<TARGET_OBJECTS:kernels_${family}>)
  target_compile_definitions(unspool_core PRIVATE UNSPOOL_HAS_${upper})
endfunction()

# The compiler knows the target better than CMAKE_SYSTEM_PROCESSOR does. A universal macOS build is portable only.
include(CheckCXXSourceCompiles)
include(CheckCXXCompilerFlag)
check_cxx_source_compiles("#if !defined(__x86_64__) && !defined(_M_X64)\n#error\n#endif\nint main() {}" TARGET_X86)
check_cxx_source_compiles("#ifndef __aarch64__\n#error\n#endif\nint main() {}" TARGET_ARM)

add_kernels(portable)
if(TARGET_X86 AND CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  add_kernels(avx2 /arch:AVX2)
  add_kernels(avx_vnni /arch:AVX2)
  add_kernels(avx512 /arch:AVX512)
  add_kernels(avx512_vnni /arch:AVX512)
elseif(TARGET_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    add_kernels(avx_vnni ${avx2} -mavxvnni)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
elseif(TARGET_ARM)
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()

if(UNSPOOL_SELF_TEST)
  add_executable(self_test tests/backends/native/self_test.cpp)
  target_link_libraries(self_test PRIVATE unspool_core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The stable ABI takes effect from Python 3.12. With a domain of its own, a module shares no types and no translation
# of exceptions with any other that nanobind has made.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN unspool_native csrc/bindings.cpp csrc/encoder_bindings.cpp)
target_link_libraries(_native PRIVATE unspool_core)

nanobind_add_module(_choose STABLE_ABI NB_DOMAIN unspool_choose NOMINSIZE
  csrc/choose/bindings.cpp csrc/choose/choose.cpp csrc/choose/predictions.cpp)
if(NOT MSVC)
  target_compile_options(_choose PRIVATE -fno-trapping-math) # So that loops with selects vectorise.
endif()

install(TARGETS _native _choose LIBRARY DESTINATION unspool)
