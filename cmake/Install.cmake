# `cmake --install` and CPack: the programs, the client library with its CMake package, and the schema.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

foreach(program quantd quantctl)
  if(TARGET ${program})
    install(TARGETS ${program})
  endif()
endforeach()

set(libraries client common format internal method ops proto)
foreach(library ${libraries})
  set_target_properties(quantd_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS quantd_${library} EXPORT quantd INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(DIRECTORY client/include/ kernels/format/include/ kernels/method/include/
                  kernels/ops/include/ ${PROJECT_BINARY_DIR}/kernels/ops/include/ TYPE INCLUDE)
install(DIRECTORY proto/quantd DESTINATION ${CMAKE_INSTALL_DATADIR}/quantd/proto)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/quantd)
write_basic_package_version_file(quantdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT quantd NAMESPACE quantd:: FILE quantdTargets.cmake DESTINATION ${package})
install(FILES cmake/quantdConfig.cmake ${PROJECT_BINARY_DIR}/quantdConfigVersion.cmake
        DESTINATION ${package})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The quantd project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Quantizes, dequantizes and multiplies tensors over gRPC")
set(CPACK_PACKAGE_DESCRIPTION "The quantd server, quantctl, and the C++ client library.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# What a program that links the client needs besides.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libabsl-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev, protobuf-compiler-grpc")
include(CPack)
