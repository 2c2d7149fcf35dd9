cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES C CXX)

# With -DQUANTD_GIT=URL it builds the client from source. Otherwise it uses an installed one.
if(QUANTD_GIT)
  include(FetchContent)
  FetchContent_Declare(quantd GIT_REPOSITORY ${QUANTD_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(quantd)
else()
  find_package(quantd REQUIRED)
endif()

add_executable(example main.cc)
target_link_libraries(example PRIVATE quantd::client)
