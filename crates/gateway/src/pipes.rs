//! A bounded pool of pipes for `splice`. A connection holds one only while bytes are in it.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use crate::limits;

#[derive(Default)]
pub struct Pipes {
    idle: RefCell<Vec<Pipe>>,
    existing: Rc<Cell<usize>>,
}

/// Dropping a pipe closes it, so bytes that are left in it can never reach another connection.
pub struct Pipe {
    pub output: OwnedFd,
    pub input: OwnedFd,
    existing: Rc<Cell<usize>>,
}

impl Pipes {
    /// An empty pipe, unless all are in use or no descriptors are left.
    pub fn take(&self) -> Option<Pipe> {
        if let Some(pipe) = self.idle.borrow_mut().pop() {
            return Some(pipe);
        }
        if self.existing.get() == limits::PIPES {
            return None;
        }
        let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // Over the user's quota the pipe keeps its default size, which is only slower.
        let _ = fcntl_setpipe_size(&input, limits::PIPE_BYTES);
        self.existing.update(|count| count + 1);
        Some(Pipe { output, input, existing: self.existing.clone() })
    }

    /// Takes back a pipe that is empty.
    pub fn give_back(&self, pipe: Pipe) {
        self.idle.borrow_mut().push(pipe);
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.existing.update(|count| count - 1);
    }
}
