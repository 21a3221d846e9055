#pragma once

#include <backreel/backreel.h>

#include <iostream>
#include <new>

namespace published {

inline void print(const std::string& text) {
  if (!(std::cout << text << std::flush)) throw std::runtime_error("cannot write to the standard output");
}

// Gives a program's exit status. An error becomes one line, which ends with the advice if memory ran out.
inline int run_program(const char* name, const char* memory_advice, const std::function<void()>& body) {
  std::string message;
  try {
    body();
    return 0;
  } catch (const backreel::OutOfMemory& error) {
    message = std::string("too little memory (") + error.what() + "). " + memory_advice;
  } catch (const std::bad_alloc&) {
    message = std::string("too little memory. ") + memory_advice;
  } catch (const std::exception& error) {
    message = error.what();
  }
  std::cerr << name << ": " << backreel::printable(message) << '\n';
  return 1;
}

}  // namespace published
