#include "bench/studies/command_line.h"

#include <CLI/CLI.hpp>

#include <filesystem>
#include <iostream>

namespace bench {

// Only the form is checked. Device::parse may initialise CUDA, which a study that forks must not do yet.
void add_device(CLI::App& app, const std::string& name, std::string& device) {
  const auto check = [](const std::string& given) -> std::string {
    if (given == "cpu" || given == "cuda" || given == "auto" || given.starts_with("cuda:")) return "";
    return "must be cpu, cuda, cuda:N or auto, but is '" + given + "'";
  };
  app.add_option(name, device, "cpu, cuda, cuda:N or auto")->check(check)->capture_default_str();
}

void add_count(CLI::App& app, const std::string& name, int& count, const std::string& help) {
  app.add_option(name, count, help)->check(CLI::Range(1, 1'000'000))->capture_default_str();
}

void add_folder(CLI::App& app, std::string& folder, const std::string& help) {
  app.add_option("folder", folder, help)->required()->check(CLI::ExistingDirectory);
}

void add_choice(CLI::App& app, const std::string& name, std::string& choice,
                const std::set<std::string>& choices, const std::string& help) {
  app.add_option(name, choice, help)->required()->check(CLI::IsMember(choices));
}

int run_study_program(int argc, char** argv, const std::string& summary,
                      const std::function<void(CLI::App&)>& add_arguments,
                      const std::function<bool()>& study) {
  CLI::App app(summary, std::filesystem::path(argv[0]).filename());
  try {
    add_arguments(app);
    app.parse(argc, argv);
    return study() ? 0 : 1;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << app.get_name() << ": " << error.what() << '\n';
    return 1;
  }
}

}  // namespace bench
