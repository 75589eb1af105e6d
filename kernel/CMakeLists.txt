# Builds the library that omle_jax/inference/native.py loads.
cmake_minimum_required(VERSION 3.18)
project(omle_kernel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib)

add_library(_kernel MODULE call.cc)
set_target_properties(_kernel PROPERTIES PREFIX "")
target_include_directories(_kernel SYSTEM PRIVATE "${jaxlib}/include")

function(add_loops name)
  add_library(${name} OBJECT loops.cc)
  target_compile_definitions(${name} PRIVATE OMLE_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_kernel PRIVATE ${name})
endfunction()

add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2 -mavx2 -mfma)
  add_loops(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_kernel PRIVATE OMLE_X86)
endif()

install(TARGETS _kernel LIBRARY DESTINATION omle_jax/inference)
