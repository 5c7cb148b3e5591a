kvlane_part(options COLD SOURCES options.cc)
