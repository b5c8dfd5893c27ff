//! Calls into the C interface of the `quickjs-wasi` build. Nothing that it returns is trusted.

use wasmtime::{Instance, Memory, StoreContextMut, Val, bail, format_err};

use crate::host::Host;

/// The address of a JavaScript value in the guest.
pub type Handle = u32;

pub const COMPILE_ONLY: u32 = 1 << 5;
/// Allows `await` in a script. Its result is then a promise of `{value}`.
pub const ASYNC: u32 = 1 << 7;

type Result<T> = wasmtime::Result<T>;

pub struct Js<'a>(pub StoreContextMut<'a, Host>);

impl<'a> Js<'a> {
    pub fn attach(mut store: StoreContextMut<'a, Host>, instance: Instance) -> Result<Self> {
        let Some(memory) = instance.get_memory(&mut store, "memory") else { bail!("no memory") };
        store.data_mut().javascript.exports = Some((instance, memory));
        Ok(Self(store))
    }

    fn exports(&self) -> Result<(Instance, Memory)> {
        self.0.data().javascript.exports.ok_or_else(|| format_err!("QuickJS has not started"))
    }

    /// Calls an export. One without a result gives 0.
    pub async fn call(&mut self, name: &str, arguments: &[u32]) -> Result<u32> {
        let Some(function) = self.exports()?.0.get_func(&mut self.0, name) else {
            bail!("QuickJS has no {name}")
        };
        let arguments: Vec<_> = arguments.iter().map(|it| Val::I32(*it as i32)).collect();
        let mut result = [Val::I32(0)];
        let results = function.ty(&self.0).results().len().min(1);
        function.call_async(&mut self.0, &arguments, &mut result[..results]).await?;
        Ok(result[0].i32().unwrap_or(0) as u32)
    }

    fn memory_from(&self, at: u32) -> Result<&[u8]> {
        self.exports()?
            .1
            .data(&self.0)
            .get(at as usize..)
            .ok_or_else(|| format_err!("a bad address"))
    }

    fn read(&self, at: u32, length: u32) -> Result<&[u8]> {
        self.memory_from(at)?.get(..length as usize).ok_or_else(|| format_err!("a bad length"))
    }

    pub fn word(&self, at: u32) -> Result<u32> {
        Ok(u32::from_le_bytes(self.read(at, 4)?.try_into()?))
    }

    pub fn c_string(&self, at: u32) -> Result<String> {
        Ok(std::ffi::CStr::from_bytes_until_nul(self.memory_from(at)?)?.to_string_lossy().into())
    }

    pub fn write(&mut self, at: u32, bytes: &[u8]) -> Result<()> {
        Ok(self.exports()?.1.write(&mut self.0, at as usize, bytes)?)
    }

    /// Copies `bytes` and a NUL to the guest's heap.
    pub async fn put(&mut self, bytes: &[u8]) -> Result<u32> {
        let length = u32::try_from(bytes.len() + 1)?;
        let at = self.call("wasm_malloc", &[length]).await?;
        if at == 0 {
            bail!("QuickJS is out of memory");
        }
        self.write(at, bytes)?;
        self.write(at.saturating_add(length - 1), &[0]).map(|()| at)
    }

    /// Calls an export whose arguments `arrange` makes from the address and length of `bytes`.
    pub async fn with<const N: usize>(
        &mut self,
        name: &str,
        bytes: &[u8],
        arrange: impl FnOnce(u32, u32) -> [u32; N],
    ) -> Result<u32> {
        let at = self.put(bytes).await?;
        let result = self.call(name, &arrange(at, bytes.len() as u32)).await?;
        self.call("wasm_free", &[at]).await.map(|_| result)
    }

    pub async fn string(&mut self, text: &str) -> Result<Handle> {
        self.with("qjs_new_string", text.as_bytes(), |at, length| [at, length]).await
    }

    pub async fn buffer(&mut self, bytes: &[u8]) -> Result<Handle> {
        self.with("qjs_new_array_buffer", bytes, |at, length| [at, length]).await
    }

    pub async fn property(&mut self, object: Handle, name: &str) -> Result<Handle> {
        self.with("qjs_get_prop_string", name.as_bytes(), |at, _| [object, at]).await
    }

    pub async fn eval(&mut self, code: &str, name: &str, flags: u32) -> Result<Handle> {
        let name = self.put(name.as_bytes()).await?;
        let value = self.with("qjs_eval", code.as_bytes(), |at, length| [at, length, name, flags]);
        let value = value.await?;
        self.call("wasm_free", &[name]).await.map(|_| value)
    }

    /// Copies out what `getter` points to, and returns that address too.
    async fn contents(&mut self, getter: &str, value: Handle) -> Result<(u32, Vec<u8>)> {
        let length_at = self.put(&[0; 4]).await?;
        let at = self.call(getter, &[value, length_at]).await?;
        let length = self.word(length_at)?;
        self.call("wasm_free", &[length_at]).await?;
        if at == 0 {
            bail!("QuickJS gave no contents");
        }
        Ok((at, self.read(at, length)?.to_vec()))
    }

    pub async fn text(&mut self, value: Handle) -> Result<String> {
        let (at, bytes) = self.contents("qjs_get_string_len", value).await?;
        self.call("qjs_free_cstring", &[at]).await?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
    }

    pub async fn bytes(&mut self, buffer: Handle) -> Result<Vec<u8>> {
        Ok(self.contents("qjs_get_array_buffer", buffer).await?.1)
    }

    pub async fn free(&mut self, value: Handle) -> Result<()> {
        self.call("qjs_free_value", &[value]).await.map(drop)
    }

    pub async fn forget_exception(&mut self) -> Result<()> {
        let exception = self.call("qjs_get_exception", &[]).await?;
        self.free(exception).await
    }

    /// Calls a function and frees it and its arguments. `None` leaves its exception pending.
    pub async fn apply(
        &mut self,
        function: Handle,
        this: Handle,
        arguments: &[Handle],
    ) -> Result<Option<Handle>> {
        let list: Vec<_> = arguments.iter().flat_map(|it| it.to_le_bytes()).collect();
        let count = arguments.len() as u32;
        let result = self.with("qjs_call", &list, |at, _| [function, this, count, at]).await?;
        for value in arguments.iter().chain([&function]) {
            self.free(*value).await?;
        }
        match self.call("qjs_is_exception", &[result]).await? {
            0 => Ok(Some(result)),
            _ => self.free(result).await.map(|()| None),
        }
    }

    /// Calls a method of the driver.
    pub async fn invoke(&mut self, method: &str, arguments: &[Handle]) -> Result<Option<Handle>> {
        let driver = self.0.data().javascript.driver;
        let function = self.property(driver, method).await?;
        self.apply(function, driver, arguments).await
    }

    /// The same, with text for the arguments and the result.
    pub async fn ask(&mut self, method: &str, texts: &[&str]) -> Result<Option<String>> {
        let mut arguments = Vec::new();
        for text in texts {
            arguments.push(self.string(text).await?);
        }
        let Some(result) = self.invoke(method, &arguments).await? else { return Ok(None) };
        let text = self.text(result).await?;
        self.free(result).await.map(|()| Some(text))
    }
}
