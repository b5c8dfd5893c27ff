//! The drivers that go into the guests. Those that a stock interpreter can run serve the other
//! tiers too, so that code behaves alike on all.

/// Where the Python guest looks for its standard library.
pub const PYTHON_LIBRARY: &str = "/python";
/// Where it looks for packages.
pub const PYTHON_PACKAGES: &str = "/packages";

/// Runs one piece of Python. It needs CPython 3.8.
pub const PYTHON_CELL: &str = include_str!("../guests/bulkhead_cell.py");

/// The files that `componentize-py` builds the Python guest from, by name.
pub const PYTHON_GUEST: &[(&str, &str)] = &[
    ("bulkhead_cell.py", PYTHON_CELL),
    ("bulkhead_guest.py", include_str!("../guests/bulkhead_guest.py")),
    ("python.wit", include_str!("../guests/python.wit")),
];

/// What the JavaScript drivers share.
pub const JAVASCRIPT_CELL: &str = include_str!("../guests/cell.js");

/// The parts of the QuickJS driver, in order.
pub const JAVASCRIPT_GUEST: &[&str] = &[
    JAVASCRIPT_CELL,
    include_str!("../guests/inspect.js"),
    include_str!("../guests/builtins.js"),
    include_str!("../guests/quickjs.js"),
];
