#include "core/bindings.h"

#include "table/params.h"

namespace pycsx {

void bind_table(py::module_& module) {
  bind_kernel(module, "parse_table", parse_table,
              {PYCSX_FIELD(text), PYCSX_FIELD(size), PYCSX_FIELD(first_line),
               PYCSX_FIELD(separator), PYCSX_FIELD(decimal), PYCSX_FIELD(skips_blank_lines),
               PYCSX_FIELD(values), PYCSX_FIELD(row_capacity), PYCSX_FIELD(width)});
  bind_kernel(module, "format_table", format_table,
              {PYCSX_FIELD(values), PYCSX_FIELD(row_count), PYCSX_FIELD(width),
               PYCSX_FIELD(separator), PYCSX_FIELD(text)});
  module.attr("MAX_TABLE_CELL_BYTES") = kMaxTableCellBytes;
}

const OpRegistration kTableOp(nullptr, nullptr, bind_table);

}  // namespace pycsx
