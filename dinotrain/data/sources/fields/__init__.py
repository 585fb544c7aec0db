"""Files that each hold many images, read by their field's own library: tables, arrays, slides, scenes and scans."""
