include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/backreel)
install(TARGETS backreel backreel_reference EXPORT backreel_targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT backreel_targets NAMESPACE backreel:: FILE backreel-targets.cmake DESTINATION ${package_dir})
# In a file of its own, so that a project which does not use it needs no MPI.
if(BACKREEL_WITH_MPI)
  install(TARGETS backreel_distributed EXPORT backreel_distributed_targets
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT backreel_distributed_targets NAMESPACE backreel:: FILE backreel-distributed-targets.cmake
          DESTINATION ${package_dir})
  install(FILES cmake/FindNCCL.cmake DESTINATION ${package_dir})
endif()

install(FILES cmake/FindLibZip.cmake DESTINATION ${package_dir})
configure_file(cmake/backreel-config.cmake.in backreel-config.cmake @ONLY)
write_basic_package_version_file(backreel-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/backreel-config.cmake ${PROJECT_BINARY_DIR}/backreel-config-version.cmake
        DESTINATION ${package_dir})
install(FILES CHANGELOG.md CONTRIBUTING.md LICENSE README.md DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/backreel)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/backreel)
