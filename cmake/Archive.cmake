# The target `package`: all that is installed, as one archive that works wherever it is unpacked.

set(flavour cpu)
if(BACKREEL_WITH_CUDA)
  set(flavour cuda${CUDAToolkit_VERSION_MAJOR})
endif()
string(TOLOWER backreel-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}-${flavour}
       CPACK_PACKAGE_FILE_NAME)
set(CPACK_GENERATOR TGZ)
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES /build/ /[.]git/)
include(CPack)
