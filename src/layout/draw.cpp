#include "layout/draw.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/number.h"
#include "ir/syntax.h"
#include "layout/fit.h"
#include "layout/indices.h"
#include "layout/tables.h"

namespace tw {
namespace {

using Holders = std::vector<std::vector<Holder>>;

size_t most_copies(const Holders& holders) {
  size_t most = 1;
  for (const std::vector<Holder>& copies : holders) most = std::max(most, copies.size());
  return most;
}

/// With only the parentheses that Python needs, and none within a sum, however it is grouped.
std::string formula(const Expr& e, int context = 0) {
  const int level = syntax::precedence(e->op);
  if (level == 0) return to_string(e);
  const std::string text = format("{} {} {}", formula(e->args[0], level), info(e->op).name,
                                  formula(e->args[1], e->op == Op::Add ? level : level + 1));
  return level < context ? format("({})", text) : text;
}

std::string escape(std::string_view text) {
  std::string result;
  for (const char c : text) {
    switch (c) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      default: result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;  // XML has no way to write control characters.
    }
  }
  return result;
}

/// As `#rrggbb`, which every renderer knows. `hue` is in turns.
std::string colour(double hue, double lightness) {
  constexpr std::string_view kHex = "0123456789abcdef";
  constexpr double kSaturation = 0.7;
  std::string text = "#";
  for (const double phase : {0.0, 8.0, 4.0}) {
    const double k = std::fmod(phase + hue * 12, 12);
    const double swing = kSaturation * std::min(lightness, 1 - lightness);
    const auto byte = std::lround(255 * (lightness - swing * std::clamp(std::min(k - 3, 9 - k), -1.0, 1.0)));
    text += {kHex[byte / 16], kHex[byte % 16]};
  }
  return text;
}

constexpr int64_t kMargin = 40, kHeading = 56, kLabelledCell = 16, kLetterWidth = 6;

/// `body` under a heading, in a picture at least `width` wide.
std::string document(std::string_view name, const std::vector<int64_t>& shape, const std::string& caption,
                     int64_t width, int64_t height, const std::string& body) {
  constexpr int64_t kCaptionLetterWidth = 8, kTitleLetterWidth = 11;
  const std::string title = format("{} [{}]", name, join(shape));
  width = 2 * kMargin +
          std::max<int64_t>({width, std::ssize(caption) * kCaptionLetterWidth, std::ssize(title) * kTitleLetterWidth});
  std::string text = format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" viewBox="0 0 {} {}" )"
                            R"(font-family="monospace" font-size="10">)"
                            "\n",
                            width, height, width, height);
  text += format("<title>{}</title>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n", escape(title));
  text += format("<text x=\"{}\" y=\"26\" font-size=\"18\" font-weight=\"bold\">{}</text>\n", kMargin, escape(title));
  text += format("<text x=\"{}\" y=\"46\" font-size=\"13\">{}</text>\n", kMargin, caption);
  return text + body + "</svg>\n";
}

/// From afar the picture shows which warp holds what, by hue and outline; from near, each thread's registers.
class Picture {
 public:
  Picture(const std::vector<int64_t>& shape, const Table& table)
      : shape_(shape),
        table_(table),
        holders_(holders_of(table, product(shape))),
        columns_(shape.empty() ? 1 : std::max<int64_t>(shape.back(), 1)),
        rows_(std::ssize(holders_) / columns_) {
    find_runs();
    if (!is_labelled()) return;
    cell_height_ = kLabelledCell;
    cell_width_ = kLabelledCell;
    for (const Run& run : runs_) {
      cell_width_ = std::max(cell_width_, ceil_div(std::ssize(label(run)) * kLetterWidth + kLetterWidth, run.length));
    }
  }

  std::string svg(std::string_view name) const {
    const size_t copies = most_copies(holders_);
    const std::string caption = format("threads {} to {}, {} registers each; T is the thread, R its registers{}",
                                       table_.team.first, table_.team.end() - 1, table_.columns,
                                       copies > 1 ? format("; the first of {} copies is shown", copies) : "");
    const int64_t top = kHeading + ceil_div(warp_count(), kKeysPerLine) * kKeyHeight + kLabelledCell;
    const std::string grid = format("<g transform=\"translate({} {})\">\n{}</g>\n", kMargin, top,
                                    boxes() + labels() + outlines() + rulers());
    return document(name, shape_, caption, std::max(columns_ * cell_width_, kKeysPerLine * kKeyWidth),
                    top + rows_ * cell_height_ + kMargin, key() + grid);
  }

 private:
  static constexpr int64_t kPlainCell = 4;
  static constexpr int64_t kKeysPerLine = 8, kKeyWidth = 72, kKeyHeight = 18;
  /// Past this, labels would make a file that viewers choke on.
  static constexpr int64_t kMostLabelledCells = 1 << 16;

  /// Neighbours in a row that lie in consecutive registers of one thread. They share a box.
  struct Run {
    int64_t row;
    int64_t column;
    int64_t length;
    Holder first;
  };

  bool is_labelled() const { return rows_ * columns_ <= kMostLabelledCells; }
  int first_warp() const { return table_.team.first / kWarpSize; }
  int64_t warp_count() const { return ceil_div(table_.team.end(), kWarpSize) - first_warp(); }

  void find_runs() {
    for (int64_t element = 0; element < std::ssize(holders_); ++element) {
      if (holders_[element].empty()) continue;
      const Run run{element / columns_, element % columns_, 1, holders_[element].front()};
      Run* last = runs_.empty() ? nullptr : &runs_.back();
      if (last != nullptr && last->row == run.row && last->column + last->length == run.column &&
          last->first.thread == run.first.thread && last->first.slot + last->length == run.first.slot) {
        ++last->length;
      } else {
        runs_.push_back(run);
      }
    }
  }

  static std::string label(const Run& run) {
    return format("T{} R{}{}", run.first.thread, run.first.slot,
                  run.length > 1 ? format("-{}", run.first.slot + run.length - 1) : "");
  }

  /// Steps of the golden ratio keep any two neighbouring warps apart. A warp darkens towards its last lane.
  static std::string colour_of(int thread) {
    const int warp = thread / kWarpSize;
    return colour(std::fmod(0.58 + warp * 0.381966, 1), 0.9 - 0.25 * (thread % kWarpSize) / kWarpSize);
  }

  std::string key() const {
    std::string text;
    for (int i = 0; i < warp_count(); ++i) {
      const int64_t x = kMargin + i % kKeysPerLine * kKeyWidth;
      const int64_t y = kHeading + i / kKeysPerLine * kKeyHeight;
      const int warp = first_warp() + i;
      text += format(R"(<rect x="{}" y="{}" width="12" height="12" fill="{}"/><text x="{}" y="{}">warp {}</text>)", x,
                     y, colour_of(warp * kWarpSize + kWarpSize / 2), x + 16, y + 10, warp) +
              "\n";
    }
    return text;
  }

  std::string boxes() const {
    std::string text = is_labelled() ? "<g stroke=\"white\">\n" : "<g>\n";
    for (const Run& run : runs_) {
      text += format("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\" fill=\"{}\"/>\n", run.column * cell_width_,
                     run.row * cell_height_, run.length * cell_width_, cell_height_, colour_of(run.first.thread));
    }
    return text + "</g>\n";
  }

  std::string labels() const {
    if (!is_labelled()) return "";
    std::string text = "<g text-anchor=\"middle\">\n";
    for (const Run& run : runs_) {
      text += format("<text x=\"{}\" y=\"{}\">{}</text>\n", (2 * run.column + run.length) * cell_width_ / 2,
                     run.row * cell_height_ + 12, label(run));
    }
    return text + "</g>\n";
  }

  /// -1 outside the tile.
  int warp_at(int64_t row, int64_t column) const {
    if (row < 0 || row >= rows_ || column < 0 || column >= columns_) return -1;
    const std::vector<Holder>& copies = holders_[row * columns_ + column];
    return copies.empty() ? -1 : copies.front().thread / kWarpSize;
  }

  std::string outlines() const {
    std::string path;
    for (int64_t row = 0; row <= rows_; ++row) {
      for (int64_t column = 0; column <= columns_; ++column) {
        const int warp = warp_at(row, column);
        const auto corner = [&] { return format("M{} {}", column * cell_width_, row * cell_height_); };
        if (warp != warp_at(row - 1, column)) path += format("{}h{}", corner(), cell_width_);
        if (warp != warp_at(row, column - 1)) path += format("{}v{}", corner(), cell_height_);
      }
    }
    return format("<path fill=\"none\" stroke=\"#333333\" d=\"{}\"/>\n", path);
  }

  std::string rulers() const {
    const int64_t column_step = cell_width_ >= 4 * kLetterWidth ? 1 : is_labelled() ? 2 : 16;
    std::string text = "<g fill=\"#555555\" text-anchor=\"middle\">\n";
    for (int64_t column = 0; column < columns_; column += column_step) {
      text += format("<text x=\"{}\" y=\"-4\">{}</text>\n", (2 * column + 1) * cell_width_ / 2, column);
    }
    text += "</g>\n<g fill=\"#555555\" text-anchor=\"end\">\n";
    for (int64_t row = 0; row < rows_ && shape_.size() > 1; row += is_labelled() ? 1 : 16) {
      text += format("<text x=\"-4\" y=\"{}\">{}</text>\n", row * cell_height_ + cell_height_ / 2 + 4, row);
    }
    return text + "</g>\n";
  }

  const std::vector<int64_t>& shape_;
  const Table& table_;
  Holders holders_;
  int64_t columns_;
  int64_t rows_;
  std::vector<Run> runs_;
  int64_t cell_width_ = kPlainCell;
  int64_t cell_height_ = kPlainCell;
};

}  // namespace

std::string describe_layout(std::string_view name, const std::vector<int64_t>& shape, const Table& table) {
  const Holders holders = holders_of(table, product(shape));
  const size_t replicas = most_copies(holders);
  Column threads;
  Column slots;
  for (const std::vector<Holder>& copies : holders) {
    for (size_t replica = 0; replica < replicas; ++replica) {
      // An element with fewer copies than others repeats its last, so the formulas hold for every replica.
      const Holder* holder = copies.empty() ? nullptr : &copies[std::min(replica, copies.size() - 1)];
      threads.push_back(holder != nullptr ? holder->thread : kAnyValue);
      slots.push_back(holder != nullptr ? holder->slot : kAnyValue);
    }
  }

  constexpr std::string_view kLetters = "ijklmn";
  std::vector<Axis> axes;
  for (size_t d = 0; d < shape.size(); ++d) {
    axes.push_back({make_var(d < kLetters.size() ? std::string{'_', kLetters[d]} : format("_i{}", d)), shape[d]});
  }
  axes.push_back({make_var("_rep"), static_cast<int64_t>(replicas)});
  return format("{} inferred layout:\n  Shape: [{}] -> [{}]\n  Thread: {}\n  Index:  [{}]\n  Replicate:  {}\n", name,
                join(shape), table.columns, formula(fit(threads, axes)), formula(fit(slots, axes)), replicas);
}

std::string draw_layout(std::string_view name, const std::vector<int64_t>& shape, const Table& table) {
  return Picture(shape, table).svg(name);
}

std::string draw_offsets(std::string_view name, const std::vector<int64_t>& shape,
                         const std::vector<int64_t>& offsets) {
  const int64_t columns = shape.empty() ? 1 : std::max<int64_t>(shape.back(), 1), count = std::ssize(offsets);
  // The longest pieces that every row can be cut into, with each piece's elements side by side in memory.
  int64_t piece = columns, last = 0;
  for (int64_t element = 0; element < count; ++element) {
    if (element > 0 && offsets[element] != offsets[element - 1] + 1) piece = std::gcd(piece, element);
    last = std::max(last, offsets[element]);
  }
  constexpr int64_t kHues = 8;
  const int64_t box = (std::ssize(std::to_string(last)) + 2) * kLetterWidth, top = kHeading + kLabelledCell;
  std::string grid;
  for (int64_t element = 0; element < count; element += piece) {
    const int64_t x = element % columns / piece * box, y = element / columns * kLabelledCell;
    const double hue = static_cast<double>(floor_mod(offsets[element] / piece, kHues)) / kHues;
    grid +=
        format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}" stroke="white"/><text x="{}" y="{}">{}</text>)",
               x, y, box, kLabelledCell, colour(hue, 0.8), x + box / 2, y + 12, offsets[element]) +
        "\n";
  }
  return document(name, shape, format("each box is {} element(s), and gives the offset of its first", piece),
                  columns / piece * box, top + count / columns * kLabelledCell + kMargin,
                  format("<g transform=\"translate({} {})\" text-anchor=\"middle\">\n{}</g>\n", kMargin, top, grid));
}

}  // namespace tw
