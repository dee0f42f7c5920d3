#pragma once

#include <string>
#include <vector>

namespace ndtrace {

// Text in aligned columns. Cells are made printable, and a very long one is shortened.
class TextTable {
 public:
  // A heading that begins with '<' marks a column that is aligned on the left.
  explicit TextTable(std::vector<std::string> headings);

  void Add(std::vector<std::string> cells);
  size_t rows() const { return rows_.size() - 1; }

  // After an empty line and the title. Nothing if there are no rows.
  std::string Render(const std::string& title) const;

 private:
  std::vector<bool> on_left_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace ndtrace
