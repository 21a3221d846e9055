# Writes OUTPUT, a C++ source whose own_text() returns all the FILES joined.
set(hex "")
foreach(path IN LISTS FILES)
  file(READ ${path} bytes HEX)
  string(APPEND hex ${bytes})
endforeach()
string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
file(WRITE ${OUTPUT} "#include \"text.h\"
static const unsigned char kBytes[] = {${bytes}};
std::string lm::own_text() { return {kBytes, kBytes + sizeof(kBytes)}; }
")
