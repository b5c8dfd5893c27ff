export API_KEY=$KEY
mkdir data
echo '(module (memory (export "memory") 1) (func (export "_start")))' >tool.wat
