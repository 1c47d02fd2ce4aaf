# Builds jaxkern._ffi. scikit-build-core runs this only when the kernels are wanted, and
# build_backend.py has then put the headers, and if need be nvcc, into the build environment.
cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to an expression in `d`, the installed distribution `name`.
function(ask_distribution variable name expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; d = m.distribution('${name}'); print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_distribution(nanobind_ROOT nanobind "d.locate_file('nanobind/cmake')")
find_package(nanobind CONFIG REQUIRED)

ask_distribution(xla_include jaxlib "d.locate_file('jaxlib/include')")
ask_distribution(jaxlib_version jaxlib "d.version")
ask_distribution(cutlass_include nvidia-cutlass "d.locate_file('cutlass_library/source/include')")

if("$ENV{JAXKERN_BUILD}" STREQUAL "pypi-nvcc")
  ask_distribution(toolkit nvidia-cuda-nvcc "d.locate_file('nvidia/cu13')")
  set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit}/lib\"")
  link_directories("${toolkit}/lib")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # Each library below names its own.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(ffi)

add_library(
  portable OBJECT
  ffi/attention/floats.cu
  ffi/attention/halves.cu
  ffi/attention/key_parts.cu
  ffi/convert/convert.cu
  ffi/convert/pack.cu
  ffi/convert/small_groups.cu
  ffi/linear/activation_backward.cu
  ffi/linear/few_rows/linear.cu
  ffi/linear/few_rows/linear_skip_layer_norm.cu
  ffi/norm/any.cu
  ffi/norm/backward.cu
  ffi/norm/int8.cu
  ffi/norm/norm.cu
  ffi/tokens/move.cu
  ffi/tokens/packing.cu
  ffi/tokens/select.cu
  ffi/tokens/sort.cu
  ffi/tokens/sum_rows.cu)

add_library(hopper OBJECT ffi/attention/hopper/tf32.cu)

# Compiles the template `function`, of the header with its name in `folder`, for each further
# argument. That is a dtype, or several with a hyphen between them.
function(instantiate kernels folder function)
  string(REGEX REPLACE ".*/" "" namespace ${folder})
  foreach(dtypes ${ARGN})
    string(REPLACE "-" ", DType::k" arguments DType::k${dtypes})
    set(source "${CMAKE_CURRENT_BINARY_DIR}/${namespace}_${function}_${dtypes}.cu")
    configure_file(ffi/common/instance.cu.in "${source}" @ONLY)
    target_sources(${kernels} PRIVATE "${source}")
  endforeach()
endfunction()
instantiate(portable linear/portable linear F8 I8 BF16 F16)
instantiate(portable linear/weight_only on_mma BF16-I4 BF16-I8 F16-I4 F16-I8)
instantiate(portable attention/backward on_mma BF16 F16)
instantiate(hopper attention/backward on_wgmma BF16 F16)
instantiate(hopper linear/weight_only on_wgmma BF16-I4 BF16-I8 F16-I4 F16-I8)
instantiate(hopper linear/hopper linear F8 I8 BF16 F16)
instantiate(hopper linear/hopper linear_and_product BF16)
instantiate(hopper linear/hopper linear_skip_layer_norm F8 I8 BF16 F16)
instantiate(hopper attention/hopper attention BF16 F16)
instantiate(hopper attention/hopper projected_attention F8 I8 BF16 F16)
target_compile_definitions(hopper PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)

# float8 instructions begin with 8.9. Hopper's PTX gives the code for 12.0, which saves a pass of the
# compiler, and the driver compiles it for other new cards.
target_compile_options(
  portable PRIVATE -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_89,code=sm_89
                   "-gencode=arch=compute_90,code=[sm_90,sm_120,compute_90]")
target_compile_options(hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

foreach(kernels portable hopper)
  target_include_directories(${kernels} SYSTEM PRIVATE "${cutlass_include}")
  target_compile_options(${kernels} PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
endforeach()

nanobind_add_module(
  _ffi STABLE_ABI NOMINSIZE
  ffi/module.cc
  ffi/common/call.cc
  ffi/common/row_gradient.cc
  ffi/common/hopper/tensor_map.cc
  ffi/attention/handler.cc
  ffi/chain/handler.cc
  ffi/convert/handler.cc
  ffi/linear/handler.cc
  ffi/norm/handler.cc
  ffi/tokens/handler.cc)
target_link_libraries(_ffi PRIVATE portable hopper)
target_include_directories(_ffi SYSTEM PRIVATE "${xla_include}"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_ffi PRIVATE JAXKERN_JAXLIB_VERSION="${jaxlib_version}")
target_compile_options(_ffi PRIVATE -Wall)
install(TARGETS _ffi LIBRARY DESTINATION jaxkern)
