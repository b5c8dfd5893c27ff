//! QEMU's microvm machine. Its only devices are serial ports for the wires, and virtiofs.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};

use super::{KERNEL, Machine, Started, boot_arguments, hand_down, path_of, widen_descriptor_table};
use crate::bridge::{Snapshot, Wire, serve_virtiofs};
use crate::waits::Waits;
use crate::{Step, kernel};

const FILES_SOCKET: &str = "/run/files";
const STATE_SOCKET: &str = "/run/state";
/// Emulation is no boundary, and these defences are dear in it: code at a new address has to be
/// translated again.
const EMULATED: &str = "mitigations=off norandmaps init_on_alloc=0 randomize_kstack_offset=off";
const PATIENCE: Duration = Duration::from_secs(60);
/// Far more than the devices and firmware of this machine take.
const MAX_STATE: u64 = 128 << 20;

/// A machine that can be saved. Its memory is ours to copy, so QEMU saves only the rest.
pub struct Running {
    control: BufReader<UnixStream>,
    greeted: bool,
    memory: File,
}

pub fn start(
    mut command: Command,
    machine: &Machine,
    snapshot: Option<&mut Snapshot>,
) -> io::Result<Started> {
    let Machine { memory_mib, cpus, .. } = machine;
    let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC)?);
    memory.set_len(memory_mib << 20)?;
    let ((wire, guest_end), (control, qemu_end)) = (UnixStream::pair()?, UnixStream::pair()?);
    let (files, files_end) = (!machine.virtiofs).then(UnixStream::pair).transpose()?.unzip();
    let mut words = format!(
        "-machine microvm,memory-backend=ram,rtc=on,pit=on,pic=on -m {memory_mib} -smp {cpus} \
         -object memory-backend-file,id=ram,size={memory_mib}M,share=on,mem-path={} \
         -nodefaults -no-user-config -display none -no-reboot -serial stdio \
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny \
         -global virtio-mmio.force-legacy=false -device virtio-serial-device,max_ports={} \
         -chardev socket,id=wire,fd={} -device virtserialport,chardev=wire,nr=1 \
         -chardev socket,id=control,fd={} -mon control,mode=control",
        path_of(&memory)?,
        2 + u8::from(files.is_some()),
        hand_down(&guest_end)?,
        hand_down(&qemu_end)?,
    );
    words += match machine.kvm {
        true => " -accel kvm -cpu host",
        false => " -accel tcg,tb-size=128 -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand",
    };
    if let Some(end) = &files_end {
        words += &format!(
            " -chardev socket,id=files,fd={} -device virtserialport,chardev=files,nr=2",
            hand_down(end)?
        );
    } else {
        widen_descriptor_table();
        serve_virtiofs(FILES_SOCKET).step("start the file server")?;
        words += &format!(
            " -chardev socket,id=files,path={FILES_SOCKET} \
             -device vhost-user-fs-device,chardev=files,tag=view"
        );
    }
    command.args(words.split(' '));
    // A machine that resumes has its kernel in memory, but must have the same firmware around it.
    let initrd = if machine.resumes { File::open("/dev/null") } else { kernel::initrd() }?;
    command.args(["-kernel", &format!("{KERNEL}/{}", kernel::IMAGE)]);
    if machine.resumes {
        command.args(["-incoming", "defer"]);
    } else {
        let mut own = if machine.kvm { String::new() } else { emulated() };
        if machine.virtiofs {
            // To free it, the kernel overwrites it. Only a machine that is saved gains by that.
            own += " retain_initrd";
        }
        command.args(["-initrd", &path_of(&initrd)?]);
        let arguments = boot_arguments(&format!("reboot=t {own}"), "serial", machine.virtiofs);
        command.args(["-append", &arguments]);
    }
    let mut devices = File::from(memfd_create("devices", MemfdFlags::CLOEXEC)?);
    let devices_number = hand_down(&devices)?;
    command.spawn().step("start QEMU")?;
    drop((command, guest_end, files_end, qemu_end));

    control.set_read_timeout(Some(PATIENCE))?;
    let mut running = Running { control: BufReader::new(control), greeted: false, memory };
    if let Some(snapshot) = snapshot {
        snapshot.fill(&running.memory)?;
        devices.write_all(snapshot.devices()).and_then(|()| devices.rewind())?;
        running.load(devices_number).step("resume the snapshot of memory")?;
    }
    let files = files.map(|it| Wire::over(it.into())).transpose()?;
    let memory = Some(running.memory.try_clone()?);
    let machine = (!machine.virtiofs).then_some(running);
    Ok(Started { wire: Wire::over(wire.into())?, files, machine, memory })
}

/// An emulated guest reads the host's cycle counter, and cannot measure its rate on a busy host.
fn emulated() -> String {
    let (start, cycles) = bulkhead_sys::guest::cycles();
    std::thread::sleep(Duration::from_millis(5));
    let (end, later) = bulkhead_sys::guest::cycles();
    let khz = u128::from(later.wrapping_sub(cycles)) * 1_000_000 / (end - start).as_nanos();
    format!("tsc_early_khz={khz} tsc=reliable no_timer_check {EMULATED}")
}

impl Running {
    pub fn memory(&self) -> &File {
        &self.memory
    }

    /// Stops the machine, and returns the state of its processors and devices.
    pub fn stop(&mut self) -> io::Result<Vec<u8>> {
        self.ask("stop", json!({}))?;
        let listener = UnixListener::bind(STATE_SOCKET)?;
        let connected =
            self.ask("migrate", json!({"uri": format!("unix:{STATE_SOCKET}")})).and_then(|_| {
                let mut waits = Waits::default();
                waits.input((), listener.as_fd());
                waits.wait(Some(PATIENCE))?.first().ok_or(io::ErrorKind::TimedOut)?;
                listener.accept()
            });
        fs::remove_file(STATE_SOCKET)?;
        let mut state = Vec::new();
        connected?.0.take(MAX_STATE).read_to_end(&mut state)?;
        self.await_migration().map(|()| state)
    }

    pub fn resume(&mut self) -> io::Result<()> {
        self.ask("cont", json!({})).map(drop)
    }

    fn load(&mut self, devices: i32) -> io::Result<()> {
        self.ask("migrate-incoming", json!({"uri": format!("fd:{devices}")}))?;
        self.await_migration().and_then(|()| self.resume())
    }

    fn await_migration(&mut self) -> io::Result<()> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let answer = self.ask("query-migrate", json!({}))?;
            match answer["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed") => return Err(io::Error::other(answer["error-desc"].to_string())),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    fn ask(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        if !std::mem::replace(&mut self.greeted, true) {
            self.ask("qmp_capabilities", json!({}))?;
            let skip_memory = json!([{"capability": "x-ignore-shared", "state": true}]);
            self.ask("migrate-set-capabilities", json!({"capabilities": skip_memory}))?;
        }
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        self.control.get_ref().write_all(request.as_bytes())?;
        loop {
            let mut line = Vec::new();
            (&mut self.control).take(1 << 20).read_until(b'\n', &mut line)?;
            let mut answer: Value = serde_json::from_slice(&line)?;
            if let Some(why) = answer["error"]["desc"].as_str() {
                return Err(io::Error::other(format!("QEMU refused `{command}`: {why}")));
            }
            // Anything else is the greeting, or an event.
            if let Some(value) = answer.get_mut("return") {
                return Ok(value.take());
            }
        }
    }
}
