#include "daemon/output/table.h"

#include <algorithm>

#include "base/text.h"

namespace ndtrace {

TextTable::TextTable(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    on_left_.push_back(heading.starts_with('<'));
    heading.erase(0, on_left_.back() ? 1 : 0);
  }
  Add(std::move(headings));
}

void TextTable::Add(std::vector<std::string> cells) {
  constexpr size_t kLongestCell = 84;
  cells.resize(on_left_.size());
  for (std::string& cell : cells) {
    if (cell.size() > kLongestCell) {
      size_t end = kLongestCell - 3;
      while (end > 0 && (cell[end] & 0xc0) == 0x80) --end;  // Not within a character.
      cell = cell.substr(0, end) + "...";
    }
    cell = Printable(cell);
  }
  rows_.push_back(std::move(cells));
}

std::string TextTable::Render(const std::string& title) const {
  if (rows() == 0) return "";
  std::vector<size_t> widths(on_left_.size());
  for (const std::vector<std::string>& row : rows_) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::string text = "\n" + title + "\n";
  for (const std::vector<std::string>& row : rows_) {
    for (size_t column = 0; column < row.size(); ++column) {
      if (widths[column] == 0) continue;
      const std::string padding(widths[column] - row[column].size(), ' ');
      text.append("  ").append(on_left_[column] ? row[column] + padding : padding + row[column]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += "\n";
  }
  return text;
}

}  // namespace ndtrace
