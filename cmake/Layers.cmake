# Keeps the layers apart. An internal header is included by its path from the root, but the root is
# on no include path. Each target exposes only its own headers, so a source that includes one of a
# target that it does not link fails to compile.

# Exposes the headers that match the patterns, to the target itself and to those that link it.
function(quantd_headers target)
  set(view ${PROJECT_BINARY_DIR}/layers/${target})
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${ARGN})
  foreach(header ${headers})
    file(CONFIGURE OUTPUT ${view}/${header} CONTENT "#include \"${PROJECT_SOURCE_DIR}/${header}\"\n")
  endforeach()
  file(GLOB_RECURSE stale RELATIVE ${view} ${view}/*)
  list(REMOVE_ITEM stale ${headers})
  foreach(header ${stale})
    file(REMOVE ${view}/${header})
  endforeach()
  quantd_include(${target} ${view})
endfunction()

# Gives the target FOLDER.h, which includes every header in that folder. So to add a format or an
# operation, there is no list to keep.
function(quantd_header_of_folder target folder)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${folder}/*.h)
  list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
  string(JOIN "" text ${headers})
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/lists/${target}/${path}.h CONTENT "${text}")
  quantd_include(${target} ${PROJECT_BINARY_DIR}/lists/${target})
endfunction()

function(quantd_include target folder)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "INTERFACE_LIBRARY")
    target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${folder}>)
  else()
    target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${folder}>)
  endif()
endfunction()
