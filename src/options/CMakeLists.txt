kvlane_part(options SOURCES options.cc)
