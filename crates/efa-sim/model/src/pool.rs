//! Numbers handed out lowest first, so that the same calls always get the same ones.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use crate::{Errno, Result};

pub struct Pool(Rc<RefCell<Numbers>>);

struct Numbers {
    limit: u32,
    never_used: u32,
    returned: BTreeSet<u32>,
}

/// Holds one number until it is dropped.
pub struct Ticket {
    number: u32,
    pool: Rc<RefCell<Numbers>>,
}

impl Pool {
    pub fn new(limit: u32) -> Self {
        Self(Rc::new(RefCell::new(Numbers { limit, never_used: 0, returned: BTreeSet::new() })))
    }

    pub fn take(&self) -> Result<Ticket> {
        let mut numbers = self.0.borrow_mut();
        let number = match numbers.returned.pop_first() {
            Some(number) => number,
            None if numbers.never_used == numbers.limit => return Err(Errno::NOMEM),
            None => {
                numbers.never_used += 1;
                numbers.never_used - 1
            }
        };
        Ok(Ticket { number, pool: Rc::clone(&self.0) })
    }
}

impl Ticket {
    pub fn number(&self) -> u32 {
        self.number
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.pool.borrow_mut().returned.insert(self.number);
    }
}
