// For compare_models.py: write_answers MODEL QUESTIONS ANSWERS. The last two are safetensors files.
#include "examples/published_model/program.h"
#include "tests/examples/published/answers.h"

int main(int argc, char** argv) {
  using namespace published;
  return run_program("write_answers", "", [&] {
    if (argc != 4) throw std::invalid_argument("it takes MODEL QUESTIONS ANSWERS");
    const br::TensorMap questions = br::load_safetensors(argv[2]);
    Model model = model_for(argv[1], questions, br::f32, br::Device::best());
    br::save_safetensors(argv[3], questions.contains("windows") ? training_answers(model, questions)
                                                                : generation_answers(model, questions));
  });
}
