cmake_minimum_required(VERSION 3.20)
project(tilewright LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(TILEWRIGHT_TESTS "Build the C++ tests" OFF)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(tilewright_core STATIC ${core_sources})
target_include_directories(tilewright_core PUBLIC src)
target_compile_options(tilewright_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(tilewright_core PUBLIC ${CMAKE_DL_LIBS})

# The simulator's loops over lanes must vectorise in every kind of build.
set_source_files_properties(
  src/sim/arithmetic.cpp src/sim/matrices.cpp src/sim/order.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
set_source_files_properties(
  src/sim/block.cpp src/sim/memory.cpp src/sim/products.cpp src/sim/shadow.cpp
  PROPERTIES COMPILE_OPTIONS -O2)

if(TILEWRIGHT_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(tilewright_tests ${test_sources})
  target_include_directories(tilewright_tests PRIVATE tests/cpp)
  target_link_libraries(tilewright_tests PRIVATE tilewright_core GTest::gtest_main)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE tilewright_core)
install(TARGETS _core LIBRARY DESTINATION tilewright)
