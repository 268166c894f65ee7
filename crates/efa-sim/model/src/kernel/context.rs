//! An open device: its handles and event files.

use std::collections::BTreeMap;
use std::rc::Rc;

use zerocopy::IntoBytes;

use crate::arena::Arena;
use crate::device::{Ah, Mr, Pd, Shared};
use crate::identity::DeviceId;
use crate::memory::Process;
use crate::nic::{Channel, Counter, Cq, Qp};
use crate::pool::{Pool, Ticket};
use crate::{Errno, Result};

pub enum Object {
    Pd(Rc<Pd>),
    Mr { _key: Mr },
    Ah { _number: Ah },
    Cq(Shared<Cq>),
    Qp(Shared<Qp>),
    Counter(Shared<Counter>),
}

impl Object {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Pd(_) => "pd",
            Self::Mr { .. } => "mr",
            Self::Ah { .. } => "ah",
            Self::Cq(_) => "cq",
            Self::Qp(_) => "qp",
            Self::Counter(_) => "counter",
        }
    }

    /// Whatever depends on an object holds a reference to it.
    fn is_in_use(&self) -> bool {
        match self {
            Self::Pd(pd) => Rc::strong_count(pd) > 1,
            Self::Cq(cq) => Rc::strong_count(cq) > 1,
            Self::Counter(counter) => Rc::strong_count(counter) > 1,
            Self::Mr { .. } | Self::Ah { .. } | Self::Qp(_) => false,
        }
    }
}

pub struct Context {
    pub device: DeviceId,
    pub owner: Rc<Process>,
    pub arena: Rc<Arena>,
    /// Whether the get-context command has run.
    pub initialised: bool,
    pub completion_channels: Vec<Rc<Channel>>,
    pub async_channels: Vec<Rc<Channel>>,
    handles: Pool,
    objects: BTreeMap<u64, (Object, Ticket)>,
}

macro_rules! lookup {
    ($($name:ident: $variant:ident -> $type:ty;)*) => {$(
        pub fn $name(&self, handle: u64) -> Result<$type> {
            match self.object(handle)? {
                Object::$variant(object) => Ok(Rc::clone(object)),
                _ => Err(Errno::INVAL),
            }
        }
    )*};
}

impl Context {
    pub fn new(device: DeviceId, owner: Rc<Process>, arena: Rc<Arena>) -> Self {
        Self {
            device,
            owner,
            arena,
            initialised: false,
            completion_channels: Vec::new(),
            async_channels: Vec::new(),
            handles: Pool::new(u32::MAX),
            objects: BTreeMap::new(),
        }
    }

    pub fn insert(&mut self, object: Object) -> Result<u32> {
        let ticket = self.handles.take()?;
        let handle = ticket.number();
        self.objects.insert(handle.into(), (object, ticket));
        Ok(handle)
    }

    pub fn object(&self, handle: u64) -> Result<&Object> {
        self.objects.get(&handle).map(|(object, _)| object).ok_or(Errno::NOENT)
    }

    lookup! {
        pd: Pd -> Rc<Pd>;
        cq: Cq -> Shared<Cq>;
        qp: Qp -> Shared<Qp>;
        counter: Counter -> Shared<Counter>;
    }

    pub fn check_removable(&self, handle: u64, kind: &str) -> Result<()> {
        match self.object(handle)? {
            object if object.kind() != kind => Err(Errno::INVAL),
            object if object.is_in_use() => Err(Errno::BUSY),
            _ => Ok(()),
        }
    }

    pub fn remove(&mut self, handle: u64) -> Option<Object> {
        self.objects.remove(&handle).map(|(object, _)| object)
    }

    pub fn take_objects(&mut self) -> impl Iterator<Item = Object> + use<> {
        std::mem::take(&mut self.objects).into_values().map(|(object, _)| object)
    }

    pub fn release_closed_channels(&mut self) {
        self.completion_channels.retain(|channel| !channel.is_closed());
        self.async_channels.retain(|channel| !channel.is_closed());
    }

    /// Tells the program that the device is gone, and wakes whoever waits for an event.
    pub fn disassociate(&mut self) {
        const DEVICE_FATAL: u32 = 8;
        for channel in &self.async_channels {
            channel.post([0, 0, DEVICE_FATAL, 0].as_bytes());
        }
        self.async_channels.iter().chain(&self.completion_channels).for_each(|channel| channel.hang_up());
    }
}
