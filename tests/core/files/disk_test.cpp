// What both formats share: files given by mistake, and saves that are cut short.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "core/files/output_file.h"
#include "core/util/override.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

void with_each_kind_of_temporary(const std::function<void()>& body) {
  for (const bool is_unnamed : {true, false}) {
    CAPTURE(is_unnamed);
    const detail::Override choice(detail::tries_unnamed_files, is_unnamed);
    body();
  }
}

// Writes past this size fail, as on a full disk.
class SizeLimit {
 public:
  explicit SizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  SizeLimit(const SizeLimit&) = delete;
  SizeLimit& operator=(const SizeLimit&) = delete;
  ~SizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit before_{};
  void (*handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

// Runs `save` again and again in another process, and kills that at a random time.
void kill_while_saving(const std::function<void()>& save, int64_t max_microseconds) {
  const pid_t saver = fork();
  REQUIRE(saver >= 0);
  if (saver == 0) {
    try {
      while (true) save();
    } catch (...) {
      _exit(1);
    }
  }
  std::this_thread::sleep_for(std::chrono::microseconds(any_between(0, max_microseconds)));
  kill(saver, SIGKILL);
  int status = 0;
  waitpid(saver, &status, 0);
  CHECK(WIFSIGNALED(status));
}

CPU_TEST("files: what is given by mistake is named, with the remedy") {
  const std::string lfs = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";
  for (const auto& [bytes, remedy] : std::initializer_list<std::pair<std::string, const char*>>{
           {lfs, "a Git LFS pointer, not the data. Run `git lfs pull`"},
           {read_bytes(sample("mistake.pkl")), "a pickle, which could run code. Load it in Python"},
           {"\x80\x02\x8a\x0al\xfc\x9c\x46\xf9 j\xa8P\x19.", "a pickle"},
           {read_bytes(sample("mistake.npz")), "an npz or another zip archive. Unzip it"},
           {"PK\x03\x04"s + std::string(26, '\x08') + "model/data.pkl", "a pickle from torch.save"},
           {"\x1f\x8b\x08 compressed", "gunzip"},
           {"GGUF\x03 and so on", "GGUF"},
           {"<!DOCTYPE html>\n<html>", "a web page"},
           {"", "it is empty"}}) {
    const TemporaryFile file(bytes);
    EXPECT_ERROR(load_safetensors(file.path()), remedy);
    EXPECT_ERROR(load_npy(file.path()), remedy);
  }
  EXPECT_ERROR(load_safetensors(sample("f32.npy")), "an npy file. Use load_npy");
  EXPECT_ERROR(load_npy(sample("every_dtype.safetensors")), "Use load_safetensors");
}

CPU_TEST("files: a path that is no file is refused, and left as it is") {
  const TemporaryFolder folder;
  const Tensor x = ones({2});
  REQUIRE(mkfifo((folder / "pipe").c_str(), S_IRWXU) == 0);
  fs::create_symlink("loop", folder / "loop");
  EXPECT_ERROR(load_npy(folder / "a\nb"), R"(/a\x0ab': cannot read it: No such file)");
  EXPECT_ERROR(load_npy(folder.path()), "it is a folder");
  EXPECT_ERROR(load_npy(folder / "pipe"), "a pipe or a device");
  EXPECT_ERROR(save_npy(folder / "missing/x", x), "cannot write it: No such file");
  EXPECT_ERROR(save_npy(folder / "missing/", x), "cannot write it: No such file");
  EXPECT_ERROR(save_npy("", x), "cannot write it");
  EXPECT_ERROR(save_npy(folder.path(), x), "it is a folder");
  EXPECT_ERROR(save_npy(folder / "pipe", x), "a pipe or a device");
  EXPECT_ERROR(save_npy(folder / "loop", x), "Too many levels of symbolic links");
  CHECK(folder.names() == "loop pipe");
}

CPU_TEST("files: a save keeps links and permissions, and leaves nothing else") {
  with_each_kind_of_temporary([] {
    const TemporaryFolder folder;
    const std::string longest(255, 'x');
    fs::create_symlink(longest, folder / "link");
    save_npy(folder / "link", ones({2}));
    const fs::perms shared = fs::perms::owner_all | fs::perms::others_write;
    fs::permissions(folder / longest, shared);
    save_npy(folder / "link", zeros({3}));
    CHECK((fs::is_symlink(folder / "link") && fs::status(folder / longest).permissions() == shared));
    expect_values(load_npy(folder / longest), {0, 0, 0});
    CHECK(folder.names() == "link " + longest);
  });
}

CPU_TEST("files: a full disk leaves the old file whole") {
  with_each_kind_of_temporary([] {
    const TemporaryFolder folder;
    const auto saves_of = [&](int64_t size) {
      const TensorMap tensors{{"a", ones({1})}, {"b", ones({size})}};
      return std::array<std::function<void()>, 4>{
          [&folder, tensors] { save_npy(folder / "n", tensors.at("b")); },
          [&folder, tensors] { save_safetensors(folder / "s", tensors); },
          [&folder, tensors] { save_safetensors(folder / "index.json", tensors, {.max_shard_bytes = 4}); },
          [&folder, tensors] { save_checkpoint(folder / "c", {tensors}); }};
    };
    for (const auto& save : saves_of(2)) save();
    const std::string names = folder.names();
    for (const auto& save : saves_of(10'000)) {
      const std::string error = error_from([&] {
        const SizeLimit limit(5000);
        save();
      });
      expect_contains(error, "cannot write it: File too large");
    }
    CHECK(folder.names() == names);
    expect_values(load_npy(folder / "n"), {1, 1});
    for (const char* name : {"s", "index.json", "c"}) {
      expect_values(load_safetensors(folder / name).at("b"), {1, 1});
    }
  });
}

CPU_TEST("files: a saver that is killed at a hundred random times leaves a whole file each time [slow]") {
  std::vector<TensorMap> models;
  for (const double value : {0, 1, 2}) {
    models.push_back({{"a", full({200'000}, value)}, {"b", full({9}, value)}});
  }
  with_each_kind_of_temporary([&] {
    for (const bool is_sharded : {false, true}) {
      const TemporaryFolder folder;
      const std::string path = folder / (is_sharded ? "index.json" : "checkpoint");
      size_t saves = 0;
      const auto save = [&] {
        const TensorMap& next = models[saves++ % models.size()];
        is_sharded ? save_safetensors(path, next, {.max_shard_bytes = 1}) : save_checkpoint(path, {next});
      };
      save();
      std::set<double> seen;
      // A slow disk may need more, before a saver gets through.
      for (int kills = 0; kills < 100 || (seen.size() < 2 && kills < 300); ++kills) {
        kill_while_saving(save, kills < 100 ? 20'000 : 1'000'000);
        const TensorMap found = load_safetensors(path);
        expect_same_bits(found.at("a"), found.at("b").select(0, 0).expand({200'000}));
        seen.insert(found.at("b").select(0, 0).item<double>());
      }
      CHECK(seen.size() > 1);
    }
  });
}

CPU_TEST("files: savers that race leave one's whole file") {
  const TemporaryFile file;
  const auto save_often = [&](double value) {
    for (int i = 0; i < 20; ++i) save_npy(file.path(), full({5000}, value));
  };
  std::thread other(save_often, 1);
  save_often(2);
  other.join();
  const Tensor found = load_npy(file.path());
  expect_same_bits(found, found.select(0, 0).expand({5000}));
}

CPU_TEST("files: savers that race for one index leave one's whole model, and nothing else") {
  const TemporaryFolder folder;
  const auto save_often = [&](double value) {
    const Tensor x = full({1}, value);
    for (int i = 0; i < 10; ++i) {
      save_safetensors(folder / "index.json", {{"a", x}, {"b", x}, {"c", x}}, {.max_shard_bytes = 1});
    }
  };
  std::thread other(save_often, 1);
  save_often(2);
  other.join();
  const TensorMap found = load_safetensors(folder.path());
  expect_same_tensors(found, {{"a", found.at("a")}, {"b", found.at("a")}, {"c", found.at("a")}});
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 4);
}

CPU_TEST("files: a lock keeps out a second one by any name, outlasts saves, and leaves nothing") {
  const TemporaryFolder folder;
  fs::create_symlink("index.json", folder / "link");
  {
    const FileLock lock(folder / "index.json");
    const FileLock another(folder / "other");
    save_safetensors(folder / "index.json", {{"a", ones({1})}});
    for (const char* name : {"index.json", "./index.json", "link"}) {
      EXPECT_ERROR(FileLock(folder / name), "it is in use by another run");
    }
  }
  CHECK(folder.names() == "index-00001-of-00001.safetensors index.json link");
  CHECK_NOTHROW(const FileLock again(folder / "link"));
}

}  // namespace
}  // namespace backreel::testing
