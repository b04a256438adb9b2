# Builds the native OpenVINO extension and its sample. The Python package needs none of this.
#
#     cmake -B build/native && cmake --build build/native && ctest --test-dir build/native
cmake_minimum_required(VERSION 3.20)
project(pagedcl LANGUAGES CXX)

include(CTest)
include(GNUInstallDirs)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
# OpenVINO's libraries lie in the wheel, off the loader's path.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# Unless OpenVINO_DIR names another OpenVINO, use the one that pip installed.
find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND AND NOT OpenVINO_DIR)
    execute_process(
        COMMAND ${Python3_EXECUTABLE} -c "from openvino.utils import get_cmake_path; print(get_cmake_path())"
        OUTPUT_VARIABLE openvino_in_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(OpenVINO QUIET COMPONENTS Runtime HINTS "${openvino_in_wheel}")
if(NOT OpenVINO_FOUND)
    message(FATAL_ERROR "OpenVINO was not found. Set Python3_EXECUTABLE to a Python that has the openvino "
                        "package, or OpenVINO_DIR to the folder of OpenVINOConfig.cmake.")
endif()

add_library(pagedcl_extension MODULE
            extension/extension.cpp extension/gpu_ops.cpp extension/paged_attention.cpp extension/recurrent.cpp)
# Most of the time goes to OpenVINO's headers, which are then read once.
set_target_properties(pagedcl_extension PROPERTIES UNITY_BUILD ON)
target_compile_definitions(pagedcl_extension PRIVATE IMPLEMENT_OPENVINO_EXTENSION_API)
target_link_libraries(pagedcl_extension PRIVATE openvino::runtime)

add_executable(pagedcl_generate samples/generate_ids.cpp)
target_link_libraries(pagedcl_generate PRIVATE openvino::runtime)

install(TARGETS pagedcl_extension pagedcl_generate
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})

if(BUILD_TESTING AND Python3_FOUND)
    set(tiny ${PROJECT_BINARY_DIR}/tiny-llama)
    file(ARCHIVE_EXTRACT INPUT ${PROJECT_SOURCE_DIR}/tests/exports/archives/llama.tar.xz DESTINATION ${tiny})
    add_test(NAME transform
             COMMAND ${Python3_EXECUTABLE} -m pagedcl transform ${tiny}/openvino_model.xml -o ${tiny}/paged.xml)
    add_test(NAME sample COMMAND pagedcl_generate $<TARGET_FILE:pagedcl_extension> ${tiny}/paged.xml 20 5 6 7)
    set_tests_properties(transform PROPERTIES FIXTURES_SETUP paged_model)
    set_tests_properties(sample PROPERTIES FIXTURES_REQUIRED paged_model)
endif()
