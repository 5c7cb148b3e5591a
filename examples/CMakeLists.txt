# Linked as a user's program is, so it sees only the public headers.
add_executable(hand_off_example hand_off.cc)
target_link_libraries(hand_off_example PRIVATE kvlane::kvlane)
target_compile_options(hand_off_example PRIVATE
  $<TARGET_PROPERTY:kvlane_flags,INTERFACE_COMPILE_OPTIONS>)
