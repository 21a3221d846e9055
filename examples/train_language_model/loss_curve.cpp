#include "loss_curve.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <locale>
#include <sstream>
#include <vector>

namespace lm {
namespace {

// In pixels: the picture, and the edges of the plot within it.
constexpr int kWidth = 720, kHeight = 400;
constexpr int kLeft = 80, kRight = 684, kTop = 20, kBottom = 344;

// Programs read these files, so numbers must not follow the user's locale.
std::ostringstream plain_stream() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  return out;
}

// The smallest of 1, 2 or 5 times a power of ten that cuts the span into six parts or fewer.
double tick_spacing(double span) {
  const double min_spacing = span / 6;
  const double power = std::pow(10, std::floor(std::log10(min_spacing)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= min_spacing) return factor * power;
  }
  return 10 * power;
}

// Maps values from `low` to `high` onto pixels.
struct Axis {
  double low, high, spacing;
  int low_pixel, high_pixel;

  double pixel(double value) const { return std::lerp(low_pixel, high_pixel, (value - low) / (high - low)); }

  std::vector<double> ticks() const {
    constexpr double kRounding = 1e-6;
    std::vector<double> values(static_cast<std::size_t>(((high - low) / spacing) + kRounding) + 1);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = low + (static_cast<double>(i) * spacing);
    return values;
  }
};

Axis step_axis(std::size_t steps) {
  const auto last = static_cast<double>(std::max<std::size_t>(steps, 2));
  return {0, last, std::max(1.0, tick_spacing(last)), kLeft, kRight};
}

// It starts and ends on a tick. A flat curve gets some room around it.
Axis loss_axis(std::span<const double> losses) {
  const auto [low, high] = std::ranges::minmax(losses);
  const double room = std::max(0.0, (0.01 * std::max(std::abs(high), 1.0)) - (high - low)) / 2;
  const double spacing = tick_spacing(high - low + (2 * room));
  return {spacing * std::floor((low - room) / spacing), spacing * std::ceil((high + room) / spacing), spacing,
          kBottom, kTop};
}

// With as many decimals as tell one tick from the next. A diverging loss may need an exponent.
std::string tick_label(double value, double spacing) {
  std::ostringstream out = plain_stream();
  const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(spacing))));
  if (spacing < 1e6) out << std::fixed << std::setprecision(decimals);
  out << value;
  return out.str();
}

void draw_line(std::ostream& out, double x1, double y1, double x2, double y2, const char* colour) {
  out << "<path d='M" << x1 << ' ' << y1 << 'L' << x2 << ' ' << y2 << "' stroke='" << colour << "'/>\n";
}

void draw_text(std::ostream& out, double x, double y, const std::string& text, const char* attributes) {
  out << "<text x='" << x << "' y='" << y << "' " << attributes << '>' << text << "</text>\n";
}

void draw_axes(std::ostream& out, const Axis& x, const Axis& y) {
  constexpr const char* kGrey = "#57606a";
  for (const double loss : y.ticks()) {
    draw_line(out, kLeft, y.pixel(loss), kRight, y.pixel(loss), "#e6e9ed");
    draw_line(out, kLeft - 5, y.pixel(loss), kLeft, y.pixel(loss), kGrey);
    draw_text(out, kLeft - 9, y.pixel(loss) + 4, tick_label(loss, y.spacing), "text-anchor='end'");
  }
  for (const double step : x.ticks()) {
    draw_line(out, x.pixel(step), kBottom, x.pixel(step), kBottom + 5, kGrey);
    draw_text(out, x.pixel(step), kBottom + 20, tick_label(step, x.spacing), "text-anchor='middle'");
  }
  draw_line(out, kLeft, kTop, kLeft, kBottom, kGrey);
  draw_line(out, kLeft, kBottom, kRight, kBottom, kGrey);
  draw_text(out, (kLeft + kRight) / 2.0, kHeight - 12, "step", "text-anchor='middle'");
  draw_text(out, -(kTop + kBottom) / 2.0, 18, "training loss, nats a byte",
            "text-anchor='middle' transform='rotate(-90)'");
}

// Where many steps share a pixel, their lowest and highest loss draw the same picture, spikes included.
std::vector<std::int64_t> positions_to_draw(std::span<const double> losses) {
  const std::int64_t steps_per_bin =
      std::max<std::int64_t>(1, std::ssize(losses) / (2 * std::int64_t{kRight - kLeft}));
  std::vector<std::int64_t> positions;
  for (auto first = losses.begin(); first != losses.end();) {
    const auto end = first + std::min(steps_per_bin, losses.end() - first);
    const auto [lowest, highest] = std::minmax_element(first, end);
    positions.push_back(std::min(lowest, highest) - losses.begin());
    if (lowest != highest) positions.push_back(std::max(lowest, highest) - losses.begin());
    first = end;
  }
  return positions;
}

// A dot marks the last step, which is all that there is to see of a single one.
void draw_curve(std::ostream& out, const Axis& x, const Axis& y, std::span<const double> losses) {
  out << "<polyline fill='none' stroke='#1f6feb' stroke-width='1.5' stroke-linejoin='round' points='";
  for (const std::int64_t i : positions_to_draw(losses)) {
    out << x.pixel(static_cast<double>(i + 1)) << ',' << y.pixel(losses[i]) << ' ';
  }
  out << "'/>\n<circle cx='" << x.pixel(static_cast<double>(losses.size())) << "' cy='"
      << y.pixel(losses.back()) << "' r='3' fill='#1f6feb'/>\n";
}

}  // namespace

std::string loss_csv(std::span<const double> losses) {
  std::ostringstream out = plain_stream();
  out << "step,loss\n" << std::setprecision(std::numeric_limits<float>::max_digits10);
  for (std::size_t i = 0; i < losses.size(); ++i) out << i + 1 << ',' << losses[i] << '\n';
  return out.str();
}

std::string loss_svg(std::span<const double> losses) {
  std::ostringstream out = plain_stream();
  out << std::fixed << std::setprecision(1) << "<svg xmlns='http://www.w3.org/2000/svg' width='" << kWidth
      << "' height='" << kHeight << "' viewBox='0 0 " << kWidth << ' ' << kHeight
      << "' font-family='sans-serif' font-size='12' fill='#24292f'>\n"
      << "<title>Training loss by step</title>\n<rect width='100%' height='100%' fill='white'/>\n";
  const Axis x = step_axis(losses.size());
  const Axis y = loss_axis(losses);
  draw_axes(out, x, y);
  draw_curve(out, x, y, losses);
  out << "</svg>\n";
  return out.str();
}

}  // namespace lm
