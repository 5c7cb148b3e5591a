# What `cmake --install` and a wheel hold.

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION kvlane COMPONENT wheel)
  if(KVLANE_CLI)
    install(TARGETS kvlane_command RUNTIME DESTINATION kvlane/bin COMPONENT wheel)
  endif()
  set(KVLANE_WHEEL_UCX "" CACHE PATH "A folder with the UCX that the wheel is to bring")
  if(KVLANE_WHEEL_UCX)
    add_dependencies(_core judge-ucx)
    install(TARGETS judge-ucx RUNTIME DESTINATION kvlane/bin COMPONENT wheel)
    install(DIRECTORY ${KVLANE_WHEEL_UCX}/ DESTINATION kvlane/ucx COMPONENT wheel)
  endif()
  return()
endif()

option(KVLANE_INSTALL "Make the rules for cmake --install" ${PROJECT_IS_TOP_LEVEL})
if(NOT KVLANE_INSTALL)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_target_property(parts kvlane_feed KVLANE_PARTS)
list(TRANSFORM parts PREPEND kvlane_)

# A program that links the parts needs neither their compiler flags nor their header-only libraries.
foreach(part IN LISTS parts)
  get_target_property(links ${part} INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM links REPLACE "^.*(kvlane_flags|Boost::headers|nlohmann_json).*$"
                               "$<BUILD_INTERFACE:\\0>")
  set_target_properties(${part} PROPERTIES INTERFACE_LINK_LIBRARIES "${links}")
endforeach()

install(TARGETS kvlane kvlane_api ${parts} EXPORT kvlane
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/kvlane TYPE INCLUDE)
if(KVLANE_CLI)
  install(TARGETS kvlane_command)
endif()

set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/kvlane)
configure_file(cmake/kvlaneConfig.cmake.in kvlaneConfig.cmake @ONLY)
write_basic_package_version_file(kvlaneConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT kvlane NAMESPACE kvlane:: FILE kvlaneTargets.cmake DESTINATION ${destination})
install(FILES ${PROJECT_BINARY_DIR}/kvlaneConfig.cmake ${PROJECT_BINARY_DIR}/kvlaneConfigVersion.cmake
  DESTINATION ${destination})
