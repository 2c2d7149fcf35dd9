# The module _quantd, in python/ of the build folder.
set(Python_EXECUTABLE ${QUANTD_PYTHON})
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include(${nanobind_folder}/nanobind-config.cmake)

nanobind_add_module(quantd_python NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN quantd call.cc module.cc)
set_target_properties(quantd_python PROPERTIES
  OUTPUT_NAME _quantd LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
quantd_headers(quantd_python *.h)
target_link_libraries(quantd_python PRIVATE quantd_client quantd_client_headers quantd_proto)
# Nothing of ours or of the messages' may meet another copy in the process.
target_link_options(quantd_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
quantd_unity(quantd_python 2)
