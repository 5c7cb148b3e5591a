# Linked as a user's program is, so each sees only the public headers.
foreach(example hand_off load_weights)
  add_executable(${example}_example ${example}.cc)
  target_link_libraries(${example}_example PRIVATE kvlane::kvlane)
  target_compile_options(${example}_example PRIVATE
    $<TARGET_PROPERTY:kvlane_flags,INTERFACE_COMPILE_OPTIONS>)
endforeach()
