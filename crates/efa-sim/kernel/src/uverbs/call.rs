// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One ioctl's attributes: checked on the way in, and written back only once the command succeeds.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{Attribute, Header};
use crate::process::Process;
use crate::protocol::Reply;
use crate::{Errno, Result};

const MANDATORY: u16 = 1 << 0;
const VALID_OUTPUT: u16 = 1 << 1;
/// The request and the response of a command that travels inside `INVOKE_WRITE`.
pub const CORE_IN: u16 = 0;
pub const CORE_OUT: u16 = 1;
/// The driver's own part of any request, and of its response.
pub const DRIVER_IN: u16 = 0x1000;
pub const DRIVER_OUT: u16 = 0x1001;

/// What an attribute may hold.
#[derive(Clone, Copy)]
pub enum Shape {
    /// An input or output of exactly this size.
    Exactly(u16),
    AtLeast(u16),
    /// An input of this size, which may be followed by zeros.
    Extensible(u16),
    /// A mask of 32 or 64 bits.
    Flags,
    /// A handle or descriptor, in the data word.
    Object,
}

/// One attribute that a command knows.
#[derive(Clone, Copy)]
pub struct Spec {
    pub id: u16,
    pub shape: Shape,
    pub required: bool,
}

/// The attributes of one ioctl, and the outputs that are to be written if it succeeds.
pub struct Call {
    pub process: Rc<Process>,
    /// The number of the descriptor on which the call was made.
    pub descriptor: i32,
    /// Each attribute with its address in the program.
    attributes: Vec<(Attribute, u64)>,
    writes: Vec<(u64, Vec<u8>)>,
    pub reply: Reply,
}

impl Call {
    /// Reads the header at `address` in the program, and checks its length and reserved fields.
    pub fn read_header(process: &Process, address: u64, page_size: u64) -> Result<Header> {
        let header: Header = process.read_value(address)?;
        let expected = size_of::<Header>() + usize::from(header.attributes) * size_of::<Attribute>();
        require(usize::from(header.length) == expected && u64::from(header.length) <= page_size, Errno::INVAL)?;
        require(header.reserved1 == 0 && header.reserved2 == 0, Errno::PROTONOSUPPORT)?;
        Ok(header)
    }

    /// Reads the attributes that follow the header, and checks them against the command's `specs`.
    pub fn read(process: &Rc<Process>, descriptor: i32, address: u64, header: &Header, specs: &[Spec]) -> Result<Self> {
        let first = address + size_of::<Header>() as u64;
        let mut given = vec![Attribute::default(); header.attributes.into()];
        process.copy_from(first, given.as_mut_bytes())?;
        let process = Rc::clone(process);
        let mut call =
            Self { process, descriptor, attributes: Vec::new(), writes: Vec::new(), reply: Reply::default() };
        for (attribute, address) in given.into_iter().zip((first..).step_by(size_of::<Attribute>())) {
            match specs.iter().find(|spec| spec.id == attribute.id) {
                Some(_) if call.has(attribute.id) => return Err(Errno::INVAL),
                Some(spec) => {
                    call.attributes.push((attribute, address));
                    call.check(&attribute, spec.shape)?;
                }
                None => require(attribute.flags & MANDATORY == 0, Errno::PROTONOSUPPORT)?,
            }
        }
        require(specs.iter().all(|spec| !spec.required || call.has(spec.id)), Errno::INVAL)?;
        Ok(call)
    }

    fn check(&self, attribute: &Attribute, shape: Shape) -> Result<()> {
        let fits = match shape {
            Shape::Exactly(size) => attribute.length == size,
            Shape::Extensible(size)
                if attribute.length > size && !is_zero(&self.bytes(attribute.id)?[size.into()..]) =>
            {
                return Err(Errno::OPNOTSUPP);
            }
            Shape::AtLeast(size) | Shape::Extensible(size) => attribute.length >= size,
            Shape::Flags => matches!(attribute.length, 4 | 8),
            Shape::Object => attribute.length == 0,
        };
        require(fits && attribute.reserved == 0, Errno::INVAL)
    }

    fn find(&self, id: u16) -> Option<(Attribute, u64)> {
        self.attributes.iter().find(|(attribute, _)| attribute.id == id).copied()
    }

    /// Whether the program passed this attribute.
    pub fn has(&self, id: u16) -> bool {
        self.find(id).is_some()
    }

    /// The bytes in an attribute, or 0 if it is absent.
    pub fn length(&self, id: u16) -> usize {
        self.find(id).map_or(0, |(attribute, _)| attribute.length.into())
    }

    /// The handle in an object attribute.
    pub fn object(&self, id: u16) -> Result<u64> {
        let (attribute, _) = self.find(id).ok_or(Errno::NOENT)?;
        require(attribute.data as i64 >= 0, Errno::INVAL).map(|()| attribute.data)
    }

    /// The descriptor in an object attribute, if it is present.
    pub fn file(&self, id: u16) -> Result<Option<i32>> {
        self.find(id).map(|(attribute, _)| i32::try_from(attribute.data as i64).map_err(|_| Errno::INVAL)).transpose()
    }

    /// An input of 8 bytes that stands for a smaller number.
    pub fn constant(&self, id: u16) -> Result<u32> {
        self.input::<u64>(id)?.try_into().map_err(|_| Errno::INVAL)
    }

    /// An input that is a mask, of which only the bits `known` may be set.
    pub fn flags(&self, id: u16, known: u32) -> Result<u32> {
        self.constant(id).and_then(|flags| require(flags & !known == 0, Errno::INVAL).map(|()| flags))
    }

    /// An input's bytes. An absent input has none.
    pub fn bytes(&self, id: u16) -> Result<Vec<u8>> {
        let Some((attribute, _)) = self.find(id) else {
            return Ok(Vec::new());
        };
        if let Some(inline) = attribute.data.as_bytes().get(..attribute.length.into()) {
            return Ok(inline.to_vec());
        }
        let mut bytes = vec![0; attribute.length.into()];
        self.process.copy_from(attribute.data, &mut bytes)?;
        Ok(bytes)
    }

    /// An input, cut or padded with zeros to the size of `T`.
    pub fn input<T: FromBytes + IntoBytes>(&self, id: u16) -> Result<T> {
        let mut value = T::new_zeroed();
        value.as_mut_bytes().iter_mut().zip(self.bytes(id)?).for_each(|(to, from)| *to = from);
        Ok(value)
    }

    /// An input that may grow. An older caller may stop after `least` bytes, and a newer one may go
    /// on with zeros.
    pub fn growing_input<T: FromBytes>(&self, id: u16, least: usize) -> Result<T> {
        let mut bytes = self.bytes(id)?;
        require(bytes.len() >= least, Errno::INVAL)?;
        bytes.resize(bytes.len().max(size_of::<T>()), 0);
        match T::read_from_prefix(&bytes) {
            Ok((value, tail)) if is_zero(tail) => Ok(value),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// The request of a command that travels inside `INVOKE_WRITE`.
    pub fn request<T: FromBytes>(&self) -> Result<T> {
        self.growing_input(CORE_IN, 0)
    }

    /// Sets an output if the caller asked for it, cut to the caller's length.
    pub fn output<T: IntoBytes + Immutable>(&mut self, id: u16, value: T) {
        let bytes = value.as_bytes();
        self.output_bytes(id, bytes[..bytes.len().min(self.length(id))].to_vec());
    }

    /// Like `output`, and zeroes the rest of the caller's buffer.
    pub fn output_padded<T: IntoBytes + Immutable>(&mut self, id: u16, value: T) {
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(self.length(id), 0);
        self.output_bytes(id, bytes);
    }

    fn output_bytes(&mut self, id: u16, bytes: Vec<u8>) {
        if let Some((attribute, address)) = self.find(id) {
            self.writes.push((attribute.data, bytes));
            let flags = attribute.flags | VALID_OUTPUT;
            self.writes.push((address + offset_of!(Attribute, flags) as u64, flags.as_bytes().to_vec()));
        }
    }

    fn data_address(&self, id: u16) -> Result<u64> {
        self.find(id).map(|(_, address)| address + offset_of!(Attribute, data) as u64).ok_or(Errno::INVAL)
    }

    /// Returns a new object's handle in the attribute's data word.
    pub fn output_handle(&mut self, id: u16, handle: u32) -> Result<()> {
        self.writes.push((self.data_address(id)?, u64::from(handle).as_bytes().to_vec()));
        Ok(())
    }

    /// Gives the program a descriptor, whose number goes in an object attribute's data word.
    pub fn output_descriptor(&mut self, id: u16, file: OwnedFd) -> Result<()> {
        self.give(self.data_address(id)?, 8, file);
        Ok(())
    }

    /// Gives the program a descriptor, whose number is a 32-bit output.
    pub fn output_descriptor_in_buffer(&mut self, id: u16, file: OwnedFd) -> Result<()> {
        self.output_padded(id, -1_i32);
        self.give(self.find(id).ok_or(Errno::INVAL)?.0.data, 4, file);
        Ok(())
    }

    fn give(&mut self, address: u64, width: u32, file: OwnedFd) {
        // The library will store the number there, so see first that it can.
        self.writes.push((address, vec![0xff; width as usize]));
        self.reply.outcome.descriptor_address = address;
        self.reply.outcome.descriptor_width = width;
        self.reply.descriptor = Some(file);
    }

    /// Writes the outputs into the program.
    pub fn commit(mut self) -> Result<Reply> {
        for (address, bytes) in &self.writes {
            self.process.copy_to(*address, bytes)?;
            self.reply.echo(*address, bytes);
        }
        Ok(self.reply)
    }
}

/// Whether every byte is zero, as in a reserved field.
pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// Fails with `otherwise` unless the condition holds.
pub fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
