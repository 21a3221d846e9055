# Writes OUTPUT, one C++ source with the snippets of all the Markdown PAGES. See pages.h.
#
# A snippet lies between the lines "```cpp" and "```", or unseen between "<!-- cpp" and "-->". A page's
# snippets run in order as one function, each in a scope inside the last, so a name may be declared again.
# Includes are lifted out of it, and so are functions and types: from a first line that is not indented to
# the next "}" or "};" that is not. An "int main()" is called where it stands.
cmake_minimum_required(VERSION 3.22...4.1)

set(type_head "^(struct|class|enum|template)[ <]")
# Unlike a variable's arguments, a function's parameters start with a type and a name, or are none.
set(word "[A-Za-z_][A-Za-z0-9_:<>]*")
set(function_head "^(${word}[&*]* )+${word}\\((\\) {|${word}[&*]* [A-Za-z_])")

# C++ is full of semicolons and brackets, so its text must never be treated as a list.
macro(take_line)
  string(FIND "${text}" "\n" length)
  string(SUBSTRING "${text}" 0 ${length} line)
  math(EXPR length "${length} + 1")
  string(SUBSTRING "${text}" ${length} -1 text)
  math(EXPR number "${number} + 1")
endmacro()

# Sets `includes`, `definitions` and `body`.
function(read_page path)
  file(READ "${path}" text)
  string(APPEND text "\n")
  set(number 0)
  foreach(variable includes definitions body scope_ends closing_fence defining)
    set(${variable} "")
  endforeach()

  while(NOT text STREQUAL "")
    take_line()
    if(closing_fence STREQUAL "")
      if(line MATCHES "^( *)(```|<!-- )cpp *$")
        set(indent "${CMAKE_MATCH_1}")
        string(REPLACE "<!-- " "-->" closing_fence "${CMAKE_MATCH_2}")
        string(APPEND body "{\n")
        string(APPEND scope_ends "}")
      endif()
      continue()
    endif()

    if(line MATCHES "^${indent}(.*)$")
      set(line "${CMAKE_MATCH_1}")
    endif()
    set(place "#line ${number} \"${path}\"\n")
    if(line STREQUAL closing_fence)
      if(defining)
        message(FATAL_ERROR "${path}:${number}: a definition must end with a brace that is not indented")
      endif()
      set(closing_fence "")
    elseif(line MATCHES "^#include")
      string(APPEND includes "${place}${line}\n")
    elseif(defining OR line MATCHES "${type_head}|${function_head}")
      if(line MATCHES "^int main\\(\\)(.*)$")
        set(defining main)
        set(line "int main_${number}()${CMAKE_MATCH_1}")
        string(APPEND body "if (const int status = main_${number}()) return status;\n")
      elseif(NOT defining)
        set(defining other)
      endif()
      if(line MATCHES "^([^ ].*)?};?( *//.*)?$")
        if(defining STREQUAL "main")
          string(REGEX REPLACE "}( *//.*)?$" "return 0; }" line "${line}")
        endif()
        set(defining "")
      endif()
      string(APPEND definitions "${place}${line}\n")
    else()
      string(APPEND body "${place}${line}\n")
    endif()
  endwhile()

  if(NOT closing_fence STREQUAL "")
    message(FATAL_ERROR "${path}: a snippet has no closing ${closing_fence}")
  endif()
  set(includes "${includes}" PARENT_SCOPE)
  set(definitions "${definitions}" PARENT_SCOPE)
  set(body "${body}${scope_ends}" PARENT_SCOPE)
endfunction()

set(all_includes "")
set(namespaces "")
set(entries "")
foreach(path IN LISTS PAGES)
  read_page("${path}")
  if(NOT body STREQUAL "")
    cmake_path(GET path FILENAME name)
    string(MAKE_C_IDENTIFIER "${name}" space)
    string(APPEND all_includes "${includes}")
    string(APPEND namespaces "namespace ${space} {\n${definitions}int run_page() {\n${body}\nreturn 0;\n}\n}\n")
    string(APPEND entries "{\"${name}\", ${space}::run_page},\n")
  endif()
endforeach()

file(WRITE "${OUTPUT}" "#include <backreel/backreel.h>
#include <iostream>
#include \"tests/manual/pages.h\"
${all_includes}
namespace br = backreel;
${namespaces}
std::vector<Page> manual_pages() { return {\n${entries}}; }
")
