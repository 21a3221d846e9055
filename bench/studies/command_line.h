#pragma once

#include <functional>
#include <set>
#include <string>

namespace CLI {
class App;
}

// The studies' command lines. CLI11 is slow to compile, so only command_line.cpp includes it.
namespace bench {

// A name that starts with -- is a flag, and any other is positional. The value passed in is the default.
void add_device(CLI::App& app, const std::string& name, std::string& device);
void add_count(CLI::App& app, const std::string& name, int& count, const std::string& help);
// These two are required.
void add_folder(CLI::App& app, std::string& folder, const std::string& help);
void add_choice(CLI::App& app, const std::string& name, std::string& choice,
                const std::set<std::string>& choices, const std::string& help);

// Runs `study`, which returns whether it passed. Returns the exit status: 1 if it fails or throws, and 2 for
// a bad argument.
int run_study_program(int argc, char** argv, const std::string& summary,
                      const std::function<void(CLI::App&)>& add_arguments,
                      const std::function<bool()>& study);

}  // namespace bench
